# The daemon with a model in place of an NVMe drive, for suites too long for a guest in a guest.
.PHONY: model-daemon
model-daemon: $(OUT)/test/vscsid-on-model

$(OUT)/test/vscsid-on-model: $(call objects,test/guest/model_drive.c src/vscsid/*.c src/vscsid/*/*.c) \
		$(OUT)/obj/method_declarations.o $(TEST_LIBRARY) $(LIBRARY)
	$(link)
