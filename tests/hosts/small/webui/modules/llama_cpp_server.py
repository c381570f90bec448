import shlex


def last_flags(args):
    """The end of llama-server's command line."""
    flags = ["--spec-draft-n-max", str(args.draft_max)] if args.model_draft else []
    extra = args.extra_flags or ""
    if extra.startswith("-"):
        return flags + shlex.split(extra)
    for name, equals, value in (item.partition("=") for item in extra.split(",") if item):
        flags += [f"--{name}", value] if equals else [f"--{name}"]
    return flags
