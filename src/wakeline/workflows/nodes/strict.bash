# Precedes the script of a shell node, which is then run by `eval -- "$__wakeline_script"`.
# It acts like `set -eo pipefail`, except that SIGPIPE (status 141) does not fail a pipeline.

# Bash tests errexit after the ERR trap returns, so disabling it here lets the script continue.
# $1 is the text of the failed command. The other arguments are its PIPESTATUS.
__wakeline_ignore_sigpipe() {
    local status
    for status in "${@:2}"; do
        if [[ $status != 0 && $status != 141 ]]; then
            # A subshell that directly follows an ignored pipeline restores errexit only in its own process.
            [[ -z ${__wakeline_ignored-} ]] || set -e
            return 0
        fi
    done
    [[ $- == *e* ]] || return 0
    # A subshell or a command substitution reports its pipeline as one status.
    [[ $# -gt 2 || $1 == \(* || $1 == *=*\$\(* || $1 == *=*\`* ]] || return 0
    __wakeline_ignored=$1
    # With -T, subshells inherit the DEBUG trap.
    set +e -T
    trap "$__wakeline_restore_errexit" DEBUG
}

# Runs before the next command. It also runs for each function, and the eval, that returns the ignored status.
__wakeline_restore_errexit='case $BASH_COMMAND in
    "$__wakeline_ignored") ;;
    *__wakeline_script*) exit 0 ;;
    *) set -e +T; __wakeline_ignored=; trap - DEBUG ;;
esac'

trap '__wakeline_ignore_sigpipe "$BASH_COMMAND" "${PIPESTATUS[@]}"' ERR
set -eEo pipefail
set --
