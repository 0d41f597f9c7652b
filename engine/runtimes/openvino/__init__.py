"""OpenVINO. It always runs in a host, so no process of ours imports it."""
