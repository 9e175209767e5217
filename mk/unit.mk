# `make run-unit-tests` builds and runs each program in test/unit, or those that TESTS names.
TESTS ?= $(patsubst test/unit/%_test.c,%,$(wildcard test/unit/*_test.c))
UNIT_RUNS := $(addprefix run-unit/,$(TESTS))

.PHONY: run-unit-tests $(UNIT_RUNS)

run-unit-tests: $(UNIT_RUNS)

$(UNIT_RUNS): run-unit/%: $(OUT)/test/%_test
	@echo "  RUN $<"
	@timeout 5m $<
