# make bench [PEER=path/to/vhost] [WORKLOADS="null ram-*"] [PAIRS=7] [DURATION=2] [BENCH_FLAGS=--help]

.PHONY: bench bench-programs
bench-programs: all $(OUT)/test/vscsid-in-lockstep
bench: bench-programs
	@VSCSI_BIN=$(OUT)/bin PYTHONPATH=test python3 -B -m bench $(BENCH_FLAGS) \
		$(if $(PEER),--peer '$(PEER)') $(if $(PAIRS),--pairs $(PAIRS)) \
		$(if $(DURATION),--seconds $(DURATION)) $(foreach name,$(WORKLOADS),'$(name)')

$(OUT)/test/vscsid-in-lockstep: $(call objects,test/bench/lockstep.c src/vscsid/*.c) \
		$(OUT)/obj/method_declarations.o $(TEST_LIBRARY) $(LIBRARY)
	@mkdir -p $(@D)
	@echo "  LD $@"
	@$(CC) $(BUILD_FLAGS) $(LDFLAGS) -o $@ $^ $(LIBS)
