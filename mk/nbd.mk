# The unit test's client is libnbd.
$(OUT)/test/nbd_test: LIBS += -lnbd
