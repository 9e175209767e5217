# `make` builds the configured flavour into build/. `make FLAVOUR=asan` (or debug, tsan, release)
# builds another one beside it, into build/asan/.

ifeq ($(wildcard build/config.mk),)
$(error run ./configure first)
endif
include build/config.mk

FLAVOUR ?= $(DEFAULT_FLAVOUR)
OUT := build$(if $(filter-out $(DEFAULT_FLAVOUR),$(FLAVOUR)),/$(FLAVOUR))

# Vectorised field copies load across separate recent stores, which stalls the core.
FLAGS_release := -O2 -fno-tree-slp-vectorize -flto=auto -D_FORTIFY_SOURCE=2 -DNDEBUG
FLAGS_debug := -O0
FLAGS_asan := -O1 -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer
FLAGS_tsan := -O1 -fsanitize=thread -Wno-tsan
FLAGS_fuzz := $(FLAGS_asan) -fsanitize=fuzzer-no-link

SOURCE_FLAGS := -std=gnu11 -D_GNU_SOURCE -Iinclude -iquote lib -iquote src/vscsid $(DPDK_CFLAGS) \
	-DALLOW_EXPERIMENTAL_API -march=x86-64-v2 -mprfchw
WARNINGS := -Wall -Wextra -Wshadow -Wformat=2 -Wmissing-prototypes -Wvla -Wno-unused-parameter
BUILD_FLAGS := -g -pthread -fno-strict-aliasing -fstack-protector-strong $(WARNINGS) $(WERROR) \
	$(FLAGS_$(FLAVOUR)) $(CFLAGS)
LIBS := -Wl,--as-needed,-z,relro,-z,now -laio -luring -ljson-c -luuid -lblkid -lisal -lresolv -lsystemd -lm
LIBS += -lgcrypt -lcryptsetup

NO_RBD := lib/bdev/rbd/absent.c
LEFT_OUT := $(if $(WITH_RBD),$(NO_RBD),$(filter-out $(NO_RBD),$(wildcard lib/bdev/rbd/*.c)))

# $(call link,MORE_FLAGS)
define link
@mkdir -p $(@D)
@echo "  LD $@"
@$(CC) $(BUILD_FLAGS) $(LDFLAGS) -o $@ $(filter %.o,$^) $(filter %.a,$^) $(LIBS) $(1)
endef

objects = $(patsubst %.c,$(OUT)/obj/%.o,$(filter-out $(LEFT_OUT),$(wildcard $(1))))
PROGRAMS := $(patsubst src/%/main.c,$(OUT)/bin/%,$(wildcard src/*/main.c))
UNIT_TESTS := $(patsubst test/unit/%.c,$(OUT)/test/%,$(wildcard test/unit/*_test.c))
LIBRARY := $(OUT)/obj/libvscsi.a
TEST_LIBRARY := $(OUT)/obj/libsupport.a

.PHONY: all unit-tests clean
.SECONDARY:
.SECONDEXPANSION:

all: $(PROGRAMS)
unit-tests: $(UNIT_TESTS)

$(OUT)/obj/%.o: %.c build/config.mk Makefile
	@mkdir -p $(@D)
	@echo "  CC $<"
	@$(CC) $(SOURCE_FLAGS) $(BUILD_FLAGS) -MMD -MP -c -o $@ $<

$(OUT)/obj/test/%.o: SOURCE_FLAGS += -Itest/unit
# The tests and their models keep their assertions in every flavour.
# control_test.c must see whether the library has assertions.
$(OUT)/obj/test/%.o: BUILD_FLAGS += $(if $(filter %/control_test.o,$@),,-UNDEBUG)

$(LIBRARY): $(call objects,lib/*/*.c lib/*/*/*.c)
$(TEST_LIBRARY): $(call objects,test/unit/support/*.c)
$(LIBRARY) $(TEST_LIBRARY):
	@rm -f $@ && $(AR) rcs $@ $(filter %.o,$^)

$(OUT)/bin/%: $$(call objects,src/$$*/*.c src/$$*/*/*.c) $(LIBRARY)
	$(link)

$(OUT)/test/%: $(OUT)/obj/test/unit/%.o $(TEST_LIBRARY) $(LIBRARY)
	$(call link,-lcunit)

clean:
	rm -rf $(addprefix build/,bin obj test release debug asan tsan fuzz)

-include $(wildcard mk/*.mk)
-include $(shell find $(OUT)/obj -name '*.d' 2>/dev/null)
