"""From flags to files: `rewrite`, `annotate`, `choose_plan` and `calibrate`."""
