# shellcheck shell=bash
# The start-up file of Bash's kernel. piped_kernels.py types the calls of these functions around each cell.

# The pipe is held open, since a cell may empty /tmp, under a number that scripts are unlikely to use.
exec 253>"$AENV_KERNEL_REPORTS"
unset AENV_KERNEL_REPORTS HISTFILE PROMPT_COMMAND
set +o history +o histexpand
PS1='' PS2=''

_aenv_begin() {
    _aenv_status=''
    printf '{"cell": %d, "type": "begun"}\n' "$1" >&253
}

# Follows a cell that has run to its end. Tracing, and a prompt such as `source venv/bin/activate` sets, would make
# output of the lines that are typed around the next cell.
_aenv_leave() {
    _aenv_status=$?
    set +o errexit +o xtrace +o verbose
    PS1='' PS2=''
    unset PROMPT_COMMAND
}

_aenv_end() {
    local status=${_aenv_status:-$?}
    _aenv_leave
    if ((status != 0)); then
        printf '{"cell": %d, "type": "error", "name": "ExitStatus", "value": "%d", "traceback": ""}\n' "$1" "$status"
    fi >&253
    printf '{"cell": %d, "type": "ended"}\n' "$1" >&253
}

# Makes a failure under `set -e` end the cell, where it would end the shell and lose its variables.
_aenv_on_error() {
    local status=$?
    if [[ -o errexit && $BASHPID == "$$" ]]; then
        set +o errexit
        _aenv_status=$status
        trap - INT
        kill -INT "$$"
    fi
}
set -o errtrace
trap '{ _aenv_on_error; } 2>/dev/null' ERR
