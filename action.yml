name: nodewise
description: Verifies an ONNX or CNTK model node by node, and keeps one comment about it on the pull request.
inputs:
  model:
    description: The model's path.
    required: true
  args:
    description: The rest of `nodewise check`, such as input files, --against and --baseline. Quote as in a shell.
    default: ""
  name:
    description: What tells this check's comment and artifact from others. By default, the model's path.
    default: ""
  server:
    description: The address of a nodewise service. With none, the check runs on the runner.
    default: ""
  token:
    description: That service's token. A fork's pull request gets none, and is checked on the runner.
    default: ""
  series:
    description: The model's series on that service, whose pinned baseline then applies.
    default: ""
  comment:
    description: Whether to comment on the pull request.
    default: "true"
  github-token:
    description: Writes the comment, for which it needs `pull-requests` set to `write`.
    default: ${{ github.token }}
outputs:
  verdict:
    description: pass, fail or incomplete. Empty if there is no report.
    value: ${{ steps.check.outputs.verdict }}
  reports:
    description: The folder with report.json, report.html, report.md and junit.xml.
    value: ${{ steps.check.outputs.reports }}
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: "3.12"
        update-environment: false
    # The action's own checkout is what gets installed, so the workflow needs no variable, which a fork would lack.
    - name: Install nodewise
      shell: bash
      run: |
        test -x "$RUNNER_TEMP/nodewise/bin/nodewise" && exit
        "$PYTHON" -m venv "$RUNNER_TEMP/nodewise"
        "$RUNNER_TEMP/nodewise/bin/pip" install --quiet -c "$GITHUB_ACTION_PATH/constraints.txt" "$GITHUB_ACTION_PATH"
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
    - id: check
      name: Check the model
      shell: bash
      run: |
        export PATH="$RUNNER_TEMP/nodewise/bin:$PATH"
        python "$GITHUB_ACTION_PATH/action/step.py"
      env:
        INPUT_MODEL: ${{ inputs.model }}
        INPUT_ARGS: ${{ inputs.args }}
        INPUT_NAME: ${{ inputs.name }}
        INPUT_SERVER: ${{ inputs.server }}
        INPUT_TOKEN: ${{ inputs.token }}
        INPUT_SERIES: ${{ inputs.series }}
        INPUT_COMMENT: ${{ inputs.comment }}
        INPUT_GITHUB_TOKEN: ${{ inputs.github-token }}
    - if: ${{ !cancelled() && steps.check.outputs.verdict != '' }}
      uses: actions/upload-artifact@v5
      with:
        name: ${{ steps.check.outputs.artifact }}
        path: ${{ steps.check.outputs.reports }}
        overwrite: true
