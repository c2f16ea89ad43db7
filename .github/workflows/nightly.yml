name: Nightly

# Never on a pull request: that would run a stranger's code on the self-hosted machine.
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      record_golden:
        description: Record the golden instead of judging against it
        type: boolean
        default: false
      scale:
        description: mini tries the runner in minutes, with no download
        type: choice
        options: [nightly, mini]
        default: nightly

permissions:
  contents: read

concurrency:
  group: nightly

jobs:
  nightly:
    # With no runner, a scheduled run would queue for a day and be cancelled.
    if: github.event_name != 'schedule' || vars.NIGHTLY_ENABLED == 'true'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 300
    env:
      RECIPE: ${{ vars.NIGHTLY_RECIPE || 'kandinsky5' }}
      SCALE: ${{ inputs.scale || 'nightly' }}
      KANDINSKY5_E2E_WRITE_REFERENCE: ${{ inputs.record_golden && '1' || '0' }}
      KANDINSKY5_E2E_NUM_GPUS: ${{ vars.NIGHTLY_GPUS || '1' }}
      PYTORCH_CUDA_ALLOC_CONF: expandable_segments:True
    steps:
      # This also clears the last night's run, so that none of its files can be uploaded as tonight's.
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Keep the environment outside the checkout, one for each set of pins
        run: echo "VENV=$RUNNER_TOOL_CACHE/distillgate-${{ hashFiles('pyproject.toml', '.ci/constraints/*.txt') }}" >> "$GITHUB_ENV"
      - name: Install
        id: install
        run: make install
      - name: Describe the machine
        run: '"$VENV/bin/python" -m workflows.collect_env'

      - name: Distil and judge
        id: run
        # Below the job's limit, which would leave no time to upload.
        timeout-minutes: 240
        env:
          ARGS: ${{ vars.NIGHTLY_ARGS }}
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          WANDB_API_KEY: ${{ secrets.WANDB_API_KEY }}
        run: make nightly RECIPE="$RECIPE"

      - name: Upload the report
        if: always()
        uses: actions/upload-artifact@v4
        with:
          name: nightly-report
          if-no-files-found: warn
          path: |
            data/${{ env.RECIPE }}_nightly/report.html
            data/${{ env.RECIPE }}_nightly/generated/video.mp4
            data/${{ env.RECIPE }}_nightly/junit.xml
            data/${{ env.RECIPE }}_nightly/summary.json
            data/${{ env.RECIPE }}_nightly/metrics.jsonl
      - name: Upload the golden
        if: inputs.record_golden && steps.run.outcome == 'success'
        uses: actions/upload-artifact@v4
        with:
          name: golden
          if-no-files-found: error
          path: data/references/

      - name: CUDA tests
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        timeout-minutes: 30
        run: make test-cuda
