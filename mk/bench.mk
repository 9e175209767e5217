# See doc/benchmarks.md.
#   make bench [PEER=path/to/vhost] [WORKLOADS="table sweep-size-*"] [PAIRS=7] [DURATION=2]
#              [RESULTS=file.json] [BENCH_FLAGS=--help]
#   make bench-report RESULTS=file.json [BENCH_FLAGS=--help]

# Debian's own Python, which has matplotlib and runs inside a guest. -S hides its packages, which
# a fresh machine does not have.
BENCH_PYTHON := VSCSI_BIN=$(OUT)/bin PYTHONPATH=test /usr/bin/python3 -B

.PHONY: bench bench-report
bench: all
	@$(BENCH_PYTHON) -S -m bench $(BENCH_FLAGS) $(if $(PEER),--peer '$(PEER)') \
		$(if $(PAIRS),--pairs $(PAIRS)) $(if $(DURATION),--seconds $(DURATION)) \
		$(if $(RESULTS),--json '$(RESULTS)') $(foreach name,$(WORKLOADS),'$(name)')

bench-report:
	@$(BENCH_PYTHON) -m bench.report $(BENCH_FLAGS) $(RESULTS)

# The workloads that count make these two variants of the daemon when they need them.
$(OUT)/test/vscsid-in-lockstep: $(call objects,test/bench/lockstep.c)
$(OUT)/test/vscsid-traced: $(call objects,test/bench/tracer.c test/guest/model_drive.c)

# With FLAVOUR=tsan: that flavour's objects, with tracer.c in place of the sanitizer's library.
$(OUT)/obj/test/bench/tracer.o $(OUT)/test/vscsid-traced: private BUILD_FLAGS += -fno-sanitize=thread
$(OUT)/test/vscsid-traced: LIBS += -Wl,--wrap=memcpy,--wrap=memmove,--wrap=memset

$(OUT)/test/vscsid-in-lockstep $(OUT)/test/vscsid-traced: $(call objects,src/vscsid/*.c src/vscsid/*/*.c) \
		$(OUT)/obj/method_declarations.o $(TEST_LIBRARY) $(LIBRARY)
	$(link)

$(OUT)/test/fill_store: $(call objects,test/bench/fill_store.c) $(LIBRARY)
	$(link)

# The simulated drive is preloaded into a daemon, so it exports nothing but ioctl(). It is always
# optimised as a whole, as it must outrun any daemon.
SIMULATOR_SOURCES := $(filter-out %/main.c,$(wildcard test/bench/simulator/*.c src/vscsi-perf/*.c \
	lib/frontend/*.c lib/util/*.c))
$(OUT)/obj/pic/%.o $(OUT)/test/simulator.so: private BUILD_FLAGS += -fPIC -fvisibility=hidden -flto=auto

$(OUT)/obj/pic/%.o: %.c build/config.mk Makefile
	@mkdir -p $(@D)
	@echo "  CC $<"
	@$(CC) $(SOURCE_FLAGS) $(BUILD_FLAGS) -MMD -MP -c -o $@ $<

$(OUT)/test/simulator.so: $(SIMULATOR_SOURCES:%.c=$(OUT)/obj/pic/%.o)
	$(call link,-shared -z defs)
