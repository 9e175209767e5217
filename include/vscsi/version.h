/* The version of every program. The scripts read it through the link scripts/version.h. */
#pragma once

#define VSCSI_VERSION_MAJOR 0
#define VSCSI_VERSION_MINOR 1
#define VSCSI_VERSION_PATCH 0
