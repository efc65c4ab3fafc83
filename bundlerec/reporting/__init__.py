"""Reading finished runs: the HTML report, `check` and `compare`."""
