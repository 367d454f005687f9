#!/bin/sh
# Usage: run.sh SECONDS [TARGET...]. Fuzzes each target, or all of them, in turn. Needs nightly Rust and cargo-fuzz.
set -eu
cd "$(dirname "$0")/.."
seconds=$1
shift
targets=${*:-$(cargo +nightly fuzz list)}
for target in $targets; do
    mkdir -p "fuzz/corpus/$target"
    # The decoders are safe Rust, so overflow checks and assertions find more than a sanitizer, and sooner.
    SEED_CORPUS="fuzz/corpus/$target" cargo +nightly fuzz run --release --debug-assertions --sanitizer none "$target" \
        -- -max_total_time="$seconds" -max_len=40000 -timeout=60 -print_final_stats=1
done
