#!/bin/sh
# Fails a CI job if an engine has become too slow or too wrong.
#
#   examples/ci-gate.sh RECIPE TEXTS [BASELINE.json]
#
# TEXTS is a file of text that the recipe does not calibrate on. Every check runs, and its reports land in
# $REPORTS. Exit status: 0 all is well, 3 a limit was missed, else that of the command that could not run.
#
# BASELINE.json is the bench.json of an earlier run on the same kind of machine. If there is no such file
# yet, the first run that passes becomes it. If it is $REPORTS/bench.json itself, each run is written to
# $REPORTS/latest.json, and replaces the baseline only if it passes. Any other baseline is never replaced.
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

# Whether the baseline, which may not exist yet, is the report of this name.
baseline_is() {
    [ "$baseline" -ef "$REPORTS/$1" ] ||
        { [ "$(dirname "$baseline")" -ef "$REPORTS" ] && [ "$(basename "$baseline")" = "$1" ]; }
}

mkdir -p "$REPORTS" "$(dirname "$baseline")" || exit 2
if baseline_is eval.json; then
    echo "$baseline is where this script writes its evaluation; choose another baseline" >&2
    exit 2
fi
result=$REPORTS/bench.json
if baseline_is bench.json; then
    result=$REPORTS/latest.json
fi
rm -f "$REPORTS/compare.xml" "$REPORTS/compare.md"  # An earlier run's verdict must not stand for this one.

check bench --recipe "$recipe" --repeat 3 \
    --require "output_tokens_per_s>=$MIN_TOKENS_PER_S" --require "ttft_ms.p99<=$MAX_TTFT_MS" \
    --report "$result" --report "$REPORTS/bench.xml" --report "$REPORTS/bench.html"

check eval --recipe "$recipe" --task agreement --dataset "$texts" \
    --require "perplexity_ratio<=$MAX_PERPLEXITY_RATIO" \
    --report "$REPORTS/eval.json" --report "$REPORTS/eval.xml"

if [ -e "$baseline" ]; then
    check compare "$baseline" "$result" --max-regression "$MAX_REGRESSION" \
        --report "$REPORTS/compare.xml" --report "$REPORTS/compare.md"
elif [ -n "$baseline" ]; then
    echo "warning: there is no $baseline yet, so nothing is compared; a passing run becomes it" >&2
fi

# Only a run that passed may become the baseline, so a retry is held to the same figures.
if [ $status -eq 0 ] && [ -n "$baseline" ] && { [ ! -e "$baseline" ] || baseline_is bench.json; }; then
    cp "$result" "$baseline.partial" && mv "$baseline.partial" "$baseline" || exit 2
fi
exit $status
