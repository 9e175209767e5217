# make bench [PEER=path/to/vhost] [WORKLOADS="null ram-*"] [PAIRS=7] [DURATION=2] [BENCH_FLAGS=--help]

.PHONY: bench
bench: all
	@VSCSI_BIN=$(OUT)/bin PYTHONPATH=test python3 -B -m bench $(BENCH_FLAGS) \
		$(if $(PEER),--peer '$(PEER)') $(if $(PAIRS),--pairs $(PAIRS)) \
		$(if $(DURATION),--seconds $(DURATION)) $(foreach name,$(WORKLOADS),'$(name)')
