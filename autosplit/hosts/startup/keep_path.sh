# Bash reads this through BASH_ENV. The web UI's start scripts unset PYTHONPATH, so the hook's folder alone is put back.
if [ -n "${AUTOSPLIT_RUN_BASH_ENV-}" ] && [ -r "$AUTOSPLIT_RUN_BASH_ENV" ]; then . "$AUTOSPLIT_RUN_BASH_ENV"; fi
trap 'case ":${PYTHONPATH-}:" in *":$AUTOSPLIT_RUN_HOOK:"*) ;; *) export PYTHONPATH="$AUTOSPLIT_RUN_HOOK${PYTHONPATH:+:$PYTHONPATH}" ;; esac' DEBUG
