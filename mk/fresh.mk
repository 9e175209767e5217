# `make test-fresh [STAGES='lint unit']`: the README's commands on a bare Debian. See doc/testing.md.
.PHONY: test-fresh

test-fresh:
	@PYTHONPATH=test /usr/bin/python3 -B -S -m install.fresh $(STAGES)
