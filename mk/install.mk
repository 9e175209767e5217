LIBS += -lsystemd
