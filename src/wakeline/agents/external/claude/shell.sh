#!/bin/sh
# Claude Code runs each command through this script, which exports the current attempt's variables.
# WAKELINE_OFFLINE is empty, or is a command prefix that disables networking.
# Without --norc, Bash takes a socket on its input for a remote login, and reads ~/.bashrc.
export HOME="$WAKELINE_HOME"
exec $WAKELINE_OFFLINE bash --norc -c ". \"\$WAKELINE_ATTEMPT\"; $1"
