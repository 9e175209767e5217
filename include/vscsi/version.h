/* The version of every program. The scripts read it through the link scripts/version.h. */
#pragma once

#define VSCSI_VERSION_MAJOR 0
#define VSCSI_VERSION_MINOR 2
#define VSCSI_VERSION_PATCH 0

#define STRINGIFY(x)	    #x
#define VERSION_OF(a, b, c) "vscsid v" STRINGIFY(a) "." STRINGIFY(b) "." STRINGIFY(c)
#define VERSION_TEXT	    VERSION_OF(VSCSI_VERSION_MAJOR, VSCSI_VERSION_MINOR, VSCSI_VERSION_PATCH)
