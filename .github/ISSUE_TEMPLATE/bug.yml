name: Bug
description: A crash, a wrong result, or a verdict that you believe is wrong.
labels: [bug]
body:
  - type: markdown
    attributes:
      value: "`docs/troubleshooting.md` leads from a red gate, an out-of-memory error or a backend error to its cause."
  - type: textarea
    id: problem
    attributes:
      label: What happened, and what did you expect?
    validations:
      required: true
  - type: textarea
    id: command
    attributes:
      label: Command, output and exit status
      description: Run it with `DISTILLGATE_LOGGING_LEVEL=DEBUG`. If it also happens at `scale=mini`, give that command.
      render: shell
    validations:
      required: true
  - type: textarea
    id: environment
    attributes:
      label: Environment
      description: The output of `python -m workflows.collect_env`. It leaves secrets out, but read it before you post it.
      render: text
    validations:
      required: true
  - type: textarea
    id: files
    attributes:
      label: The run's files
      description: >-
        `summary.json` from the run's root, which holds your prompt. For a wrong verdict, also the clip, the golden and
        its sidecar, if you can share them.
