# The daemon carries the declarations of its methods, end to end in one string.
$(OUT)/obj/method_declarations.o: $(wildcard src/vscsid/rpc/*.json) src/vscsid/rpc build/config.mk
	@mkdir -p $(@D)
	@echo "  CC src/vscsid/rpc/*.json"
	@{ echo 'const char method_declarations[] = {'; \
	   cat $(filter %.json,$^) | od -An -v -td1 | sed 's/[0-9]\+/&,/g'; \
	   echo '0 };'; } | $(CC) -x c -c -o $@ -

$(OUT)/bin/vscsid: $(OUT)/obj/method_declarations.o

.PHONY: rpc-reference
rpc-reference:
	scripts/rpc_reference.py doc/rpc.md
