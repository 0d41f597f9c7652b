"""The model as the user deploys it: the graph that onnxruntime really runs, held to the graph as written."""
