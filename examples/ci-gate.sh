#!/bin/sh
# Fails a CI job if an engine has become too slow or too wrong.
#
#   examples/ci-gate.sh RECIPE TEXTS [BASELINE.json]
#
# TEXTS is a file of text that the recipe does not calibrate on. BASELINE.json is the bench.json of an
# earlier run on the same kind of machine. Every check runs, and its reports land in $REPORTS.
# Exit status: 0 all is well, 3 a limit was missed, else that of the command that could not run.
set -u

if [ $# -lt 2 ] || [ $# -gt 3 ]; then
    echo "usage: $0 RECIPE TEXTS [BASELINE.json]" >&2
    exit 2
fi
recipe=$1 texts=$2 baseline=${3:-}
: "${REPORTS:=reports}" "${MIN_TOKENS_PER_S:=1000}" "${MAX_TTFT_MS:=2000}"
: "${MAX_PERPLEXITY_RATIO:=1.05}" "${MAX_REGRESSION:=5}"

status=0
check() {
    llmctl "$@"
    code=$?
    case $code in
        0) ;;
        3) status=3 ;;
        *) exit $code ;;
    esac
}

# The baseline is often the last run's report, which this run is about to replace.
if [ -n "$baseline" ]; then
    mkdir -p "$REPORTS" && cp "$baseline" "$REPORTS/previous.json" || exit 2
fi

check bench --recipe "$recipe" --repeat 3 \
    --require "output_tokens_per_s>=$MIN_TOKENS_PER_S" --require "ttft_ms.p99<=$MAX_TTFT_MS" \
    --report "$REPORTS/bench.json" --report "$REPORTS/bench.xml" --report "$REPORTS/bench.html"

check eval --recipe "$recipe" --task agreement --dataset "$texts" \
    --require "perplexity_ratio<=$MAX_PERPLEXITY_RATIO" \
    --report "$REPORTS/eval.json" --report "$REPORTS/eval.xml"

if [ -n "$baseline" ]; then
    check compare "$REPORTS/previous.json" "$REPORTS/bench.json" --max-regression "$MAX_REGRESSION" \
        --report "$REPORTS/compare.xml" --report "$REPORTS/compare.md"
fi

exit $status
