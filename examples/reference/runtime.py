from nodewise.engine.runtimes.hosted.runtime import HostedRuntime


class Reference(HostedRuntime):
    title = "onnx.reference"


chosen = Reference.chosen
