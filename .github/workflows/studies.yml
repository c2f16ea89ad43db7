name: Studies

on:
  schedule:
    - cron: "41 3 * * 0"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: studies

jobs:
  studies:
    runs-on: ubuntu-latest
    timeout-minutes: 350
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: make studies
      - name: Upload the reports
        if: always()
        uses: actions/upload-artifact@v4
        with:
          name: studies-reports
          if-no-files-found: warn
          path: data/*/report.html
