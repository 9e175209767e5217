# `make fuzz` runs each libFuzzer target in test/fuzz/ for FUZZ_SECONDS, under ASan and UBSan.
# `make fuzz-chain` runs one. Inputs that once found a fault are in test/fuzz/findings/<target>/.

FUZZ_SECONDS ?= 5
FUZZERS := $(patsubst test/fuzz/%_fuzz.c,%,$(wildcard test/fuzz/*_fuzz.c))

.PHONY: fuzz $(FUZZERS:%=fuzz-%)

ifeq ($(FLAVOUR),fuzz)
CC := clang

$(OUT)/test/%_fuzz: $(OUT)/obj/test/fuzz/%_fuzz.o $(TEST_LIBRARY) $(LIBRARY)
	$(call link,-fsanitize=fuzzer -lcunit)

fuzz: $(FUZZERS:%=fuzz-%)

$(FUZZERS:%=fuzz-%): fuzz-%: $(OUT)/test/%_fuzz
	@mkdir -p $(OUT)/corpus/$*
	@$< -max_total_time=$(FUZZ_SECONDS) -len_control=0 -timeout=60 -artifact_prefix=$(OUT)/$*- \
		$(addprefix -dict=,$(wildcard test/fuzz/$*.dict)) \
		$(OUT)/corpus/$* $(wildcard test/fuzz/findings/$*) >$(OUT)/$*.log 2>&1 || \
		{ tail -n 80 $(OUT)/$*.log; exit 1; }
	@echo "  $*: $$(grep '^Done' $(OUT)/$*.log)"
else
fuzz $(FUZZERS:%=fuzz-%):
	@$(MAKE) --no-print-directory FLAVOUR=fuzz $@
endif
