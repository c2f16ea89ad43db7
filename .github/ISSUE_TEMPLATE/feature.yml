name: Feature
description: A model family, a check, a backend or anything else that is missing.
labels: [enhancement]
body:
  - type: textarea
    id: goal
    attributes:
      label: What are you trying to do?
      description: Name the model, the data and the hardware.
    validations:
      required: true
  - type: textarea
    id: proposal
    attributes:
      label: What would help, and what do you do today instead?
