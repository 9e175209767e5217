# DPDK is linked statically, because a shared EAL loads every driver that is installed.
# In copies of two of its archives, four system calls are renamed to lib/vhost/user/dpdk.c's functions.

DPDK_LIBDIR := $(shell pkg-config --variable=libdir libdpdk)
DPDK_OTHERS := $(filter-out -lrte_vhost -lrte_eal,$(filter -lrte_%,$(shell pkg-config --libs libdpdk)))
DPDK_COPIES := $(OUT)/obj/librte_vhost.a $(OUT)/obj/librte_eal.a

LIBS += -Wl,--start-group $(DPDK_COPIES) $(DPDK_OTHERS:-l%=-l:lib%.a) -Wl,--end-group \
	-lbsd -lnuma -ljansson -lm

$(LIBRARY): $(DPDK_COPIES)

# $(call require_call,PATTERN): a DPDK that works in another way must fail here, and not at run time.
require_call = nm --undefined-only $< 2>/dev/null | grep -Eq ' ($(1))$$' || \
	{ echo '$< does not call $(1), as lib/vhost/user/dpdk.c assumes' >&2; exit 1; }

$(OUT)/obj/librte_vhost.a: $(DPDK_LIBDIR)/librte_vhost.a mk/dpdk.mk
	@mkdir -p $(@D)
	@$(call require_call,accept)
	@$(call require_call,listen)
	@$(call require_call,poll|__poll_chk|epoll_wait)
	@objcopy --redefine-sym accept=dpdk_accept --redefine-sym __poll_chk=poll $< $@.new
	@objcopy --redefine-sym listen=dpdk_listen --redefine-sym poll=dpdk_poll $@.new $@ && rm $@.new

$(OUT)/obj/librte_eal.a: $(DPDK_LIBDIR)/librte_eal.a mk/dpdk.mk
	@mkdir -p $(@D)
	@$(call require_call,nanosleep)
	@objcopy --redefine-sym nanosleep=dpdk_nanosleep $< $@
