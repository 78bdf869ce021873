# The driver for bash; messages.py describes the protocol.
# `exit`, `set -e` and an interruption all end this shell, which leaves its state for the next.

exec 200<"$1" 201>"$2" 2>/dev/null
__sandbox_state=$3
BASH_ARGV0=bash
shopt -s expand_aliases

__sandbox_save() {
    { set +euxv; } 2>/dev/null
    trap '' INT
    local __sandbox_name __sandbox_names
    mapfile -t __sandbox_names < <(compgen -v)
    {
        echo '# complete'
        printf 'cd %q\n' "$PWD"
        for __sandbox_name in "${__sandbox_names[@]}"; do
            case $__sandbox_name in
                __sandbox_* | BASH* | COMP_* | DIRSTACK | EPOCH* | EUID | FUNCNAME | GROUPS) ;;
                HISTCMD | LINENO | PIPESTATUS | PPID | PWD | *RANDOM | SECONDS | SHELLOPTS) ;;
                SHLVL | UID | _) ;;
                *) declare -p "$__sandbox_name" ;;
            esac
        done
        shopt -p
        declare -f
        alias -p
        umask -p
    } >|"$__sandbox_state" 2>/dev/null
}

__sandbox_next() {
    local type size LC_ALL=C IFS=' '
    builtin read -r -u 200 type __sandbox_out __sandbox_err size || exit
    __sandbox_code=
    ((size == 0)) || builtin read -r -N "$size" -u 200 __sandbox_code
    trap 'exit 130' INT
}

# To the code, its call is the whole script, so an exit trap of its own runs when the call ends.
__sandbox_run_exit_trap() {
    local __sandbox_trap
    builtin trap -p EXIT >|"$__sandbox_state"
    IFS= builtin read -rd '' __sandbox_trap <"$__sandbox_state"
    # If the next call ends the shell without our trap, at least the folder is kept.
    builtin printf 'cd %q\n' "$PWD" >|"$__sandbox_state"
    [[ $__sandbox_trap != *__sandbox_save* ]] || return 0
    trap '__sandbox_save 2>/dev/null' EXIT
    eval "set -- ${__sandbox_trap#trap -- }"
    (exit "$__sandbox_status")
    eval "${1-}"
}

__sandbox_reply() {
    trap : INT
    builtin printf '{"type": "result", "exit_code": %d}\n' "$__sandbox_status" >&201
}

# The inner loop absorbs a stray `break`.
__sandbox_loop='while __sandbox_next; do { for _ in 1; do eval "$__sandbox_code"; done'
__sandbox_loop+='; { __sandbox_status=$?; builtin set +euxv +o pipefail; } 2>/dev/null; __sandbox_run_exit_trap; }'
__sandbox_loop+=' </dev/null >|"$__sandbox_out" 2>|"$__sandbox_err" 200<&- 201>&-'
__sandbox_loop+='; __sandbox_reply; done'

source "$__sandbox_state"
printf 'cd %q\n' "$PWD" >|"$__sandbox_state"
trap '__sandbox_save 2>/dev/null' EXIT
trap : INT
echo '{"type": "ready"}' >&201
