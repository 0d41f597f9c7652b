"""Testing the installation and the device, before any model is judged by them."""
