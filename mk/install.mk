# `make install`, `make uninstall` and `make deb`. See doc/install.md.

prefix ?= $(or $(PREFIX),/usr/local)
PYTHON ?= /usr/bin/python3

# Each is linked into bin/ as vscsi-<name>.
TOOLS := $(addprefix scripts/,rpc.py top.py exporter.py setup.sh)
TOOL_NAMES := $(addprefix vscsi-,$(basename $(notdir $(TOOLS))))
COMMANDS := $(notdir $(PROGRAMS)) $(TOOL_NAMES)
UNITS := $(notdir $(wildcard packaging/*.service))
DEB_LEFTOVERS := $(addprefix debian/,.debhelper *debhelper* *.substvars files vscsid)
INTO := $(DESTDIR)$(prefix)

.PHONY: install uninstall check-prefix deb test-service

install uninstall: check-prefix
check-prefix:
	@case '$(prefix)' in [!/]* | *[\ \|\&\\\"%$$]*) \
		echo 'prefix must be an absolute path, with no space or any of |&\"%$$' >&2; exit 1; esac

install: $(PROGRAMS)
	rm -rf '$(INTO)/share/vscsid'
	install -D -t '$(INTO)/bin' $(PROGRAMS)
	install -D -t '$(INTO)/share/vscsid' $(TOOLS)
	install -m 644 -t '$(INTO)/share/vscsid' scripts/version.h
	install -D -m 644 -t '$(INTO)/share/vscsid/vscsi' scripts/vscsi/*.py
	install -D -m 644 -t '$(INTO)/share/vscsid/methods' src/vscsid/rpc/*.json
	sed -i '1s|^#!.*python3$$|#!$(PYTHON)|' '$(INTO)'/share/vscsid/*.py
	umask 022 && $(PYTHON) -m compileall -q -s '$(DESTDIR)' -p / '$(INTO)/share/vscsid/vscsi'
	for tool in $(notdir $(TOOLS)); do \
		ln -sf ../share/vscsid/$$tool '$(INTO)'/bin/vscsi-$${tool%.*} || exit; done
	install -D -m 644 -t '$(INTO)/lib/systemd/system' packaging/*.service
	cd '$(INTO)/lib/systemd/system' && sed -i 's|/usr/bin/vscsi|$(prefix)/bin/vscsi|g' $(UNITS)
	install -D -m 644 packaging/sysusers.conf '$(INTO)/lib/sysusers.d/vscsid.conf'
	install -D -m 644 -t '$(INTO)/share/doc/vscsid' README.md CHANGELOG.md
	install -D -m 644 -t '$(INTO)/share/doc/vscsid/doc' doc/*.*
	umask 022 && PYTHONPATH=scripts $(PYTHON) -B packaging/manuals.py '$(INTO)' $(COMMANDS)

uninstall:
	cd '$(INTO)' && rm -rf share/vscsid share/doc/vscsid lib/sysusers.d/vscsid.conf \
		$(UNITS:%=lib/systemd/system/%) $(COMMANDS:%=bin/%) \
		$(COMMANDS:%=share/man/man1/%.1) $(COMMANDS:%=share/bash-completion/completions/%)

# As dpkg-buildpackage would, but it reuses what is built, and cleans up only its own files.
deb:
	@dpkg-checkbuilddeps || { echo 'Run scripts/install-packages.sh deb' >&2; exit 1; }
	$(MAKE) FLAVOUR=release all
	rm -rf $(DEB_LEFTOVERS)
	MAKEFLAGS= DEB_RULES_REQUIRES_ROOT=no DEB_BUILD_OPTIONS=noautodbgsym DEB_FOLDER=build \
		debian/rules binary
	rm -rf $(DEB_LEFTOVERS)

test-service:
	@MAKEFLAGS= scripts/test.sh service
