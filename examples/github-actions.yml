# Copy this to .github/workflows/llmctl.yml, and set the repository variable LLMCTL_URL to llmctl's git URL.
#
# A push or a pull request fails if the recipe has become too slow or too wrong. A run that is started by
# hand tunes the recipe instead, and offers the result as an artifact.
#
# A self-hosted runner executes the code of every pull request, so use this in a private repository only.
name: llmctl

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

env:
  RECIPE: recipe.yaml
  TEXTS: texts.jsonl # Text that the recipe does not calibrate on.
  LATENCY: tpot_ms.p99<=20
  ACCURACY: perplexity_ratio<=1.02
  MAX_REGRESSION: 5
  BUDGET: 600

jobs:
  measure:
    runs-on: [self-hosted, linux]
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        env:
          LLMCTL_URL: ${{ vars.LLMCTL_URL }}
        run: pip install "git+$LLMCTL_URL"

      - name: Tune
        if: github.event_name == 'workflow_dispatch'
        run: |
          llmctl tune --recipe "$RECIPE" --eval-dataset "$TEXTS" --budget "$BUDGET" \
            --require "$LATENCY" --require "$ACCURACY" \
            --output reports/tuned.yaml --report reports/tune.html --report reports/tune.md

      - name: Restore the baseline
        if: github.event_name != 'workflow_dispatch'
        uses: actions/cache/restore@v4
        with:
          path: baseline.json
          key: llmctl-${{ github.sha }}
          restore-keys: llmctl-
      - name: Gate
        if: github.event_name != 'workflow_dispatch'
        run: |
          status=0
          llmctl bench --recipe "$RECIPE" --repeat 3 --require "$LATENCY" \
            --report reports/bench.json --report reports/bench.html --report reports/bench.md || status=$?
          llmctl eval --recipe "$RECIPE" --task agreement --dataset "$TEXTS" --require "$ACCURACY" \
            --report reports/eval.md || status=$?
          if [ -e baseline.json ]; then
            llmctl compare baseline.json reports/bench.json --max-regression "$MAX_REGRESSION" \
              --report reports/compare.md || status=$?
          fi
          exit "$status"

      # Only a push to main that passed becomes the baseline.
      - name: Keep the baseline
        if: github.event_name == 'push'
        run: cp reports/bench.json baseline.json
      - if: github.event_name == 'push'
        uses: actions/cache/save@v4
        with:
          path: baseline.json
          key: llmctl-${{ github.sha }}

      - name: Summarize
        if: always()
        run: cat reports/*.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: llmctl-reports
          path: reports/
