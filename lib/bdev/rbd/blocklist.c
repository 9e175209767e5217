/* Blocklisting, and whether a connection has been lately, which only old OSD maps can tell. */
#include <arpa/inet.h>
#include <inttypes.h>
#include <json-c/json.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "rbd.h"

#define CLOCK_SKEW_S 300 /* between this host and the monitors */
#define DUMP_COMMAND "\"prefix\": \"osd dump\", \"format\": \"json\""

struct address {
	int family; /* 0 if the text was no address */
	uint8_t ip[sizeof(struct in6_addr)];
	unsigned long
		suffix; /* a client's nonce, 0 for its whole host, or a range's prefix length */
};

/* From "[type:]ip:port/suffix", where an IPv6 address is in brackets. */
static struct address parse_address(const char *text)
{
	const char *slash = strrchr(text, '/'), *bracket = strrchr(text, '['), *start, *end;
	struct address address = { .family = bracket ? AF_INET6 : AF_INET };
	char ip[INET6_ADDRSTRLEN];

	end = strrchr(text, bracket ? ']' : ':');
	if (!slash || !end)
		return (struct address){ 0 };
	start = bracket ?: memrchr(text, ':', end - text);
	start = start ? start + 1 : text;
	snprintf(ip, sizeof(ip), "%.*s", (int)(end - start), start);
	address.suffix = strtoul(slash + 1, NULL, 10);
	return inet_pton(address.family, ip, address.ip) == 1 ? address : (struct address){ 0 };
}

static bool share_prefix(const struct address *a, const struct address *b, unsigned long bits)
{
	for (unsigned bit = 0; bit < MIN(bits, sizeof(a->ip) * CHAR_BIT); bit++)
		if ((a->ip[bit / CHAR_BIT] ^ b->ip[bit / CHAR_BIT]) & 0x80 >> bit % CHAR_BIT)
			return false;
	return a->family == b->family;
}

/* What matters of one OSD map. */
struct map {
	int64_t epoch;
	time_t made;
	bool lists_host; /* or a range with it */
	time_t expiry;	 /* of the entry for the client alone; 0 if there is none */
};

/* -1 if it is no time. */
static time_t parse_time(json_object *string)
{
	const char *text = json_object_get_string(string);
	struct tm time = { 0 };
	const char *rest = text ? strptime(text, "%Y-%m-%dT%H:%M:%S.", &time) : NULL;
	long offset;

	if (!rest || !strptime(rest + strspn(rest, "0123456789"), "%z", &time))
		return -1;
	offset = time.tm_gmtoff; /* which timegm() clears */
	return timegm(&time) - offset;
}

static void find_entries(json_object *list, bool of_ranges, const struct address *ours,
			 struct map *map)
{
	if (!json_object_is_type(list, json_type_object))
		return;
	json_object_object_foreach(list, text, expiry) {
		struct address entry = parse_address(text);

		if (!share_prefix(&entry, ours, of_ranges ? entry.suffix : ULONG_MAX))
			continue;
		if (of_ranges || entry.suffix == 0)
			map->lists_host = true;
		else if (entry.suffix == ours->suffix)
			map->expiry = parse_time(expiry);
	}
}

static int parse_map(json_object *dump, const struct address *ours, struct map *map)
{
	*map = (struct map){ .made = parse_time(json_object_object_get(dump, "modified")) };
	if (map->made < 0)
		return -EPROTO;
	map->epoch = json_object_get_int64(json_object_object_get(dump, "epoch"));
	find_entries(json_object_object_get(dump, "blocklist"), false, ours, map);
	find_entries(json_object_object_get(dump, "range_blocklist"), true, ours, map);
	return 0;
}

/* Epoch 0 is the newest. -ENOENT if the monitors no longer have it. */
static int read_map(rados_t cluster, int64_t epoch, const struct address *ours, struct map *map)
{
	char *command = epoch ? xasprintf("{" DUMP_COMMAND ", \"epoch\": %" PRId64 "}", epoch)
			      : xstrdup("{" DUMP_COMMAND "}");
	char *reply = NULL;
	size_t bytes = 0;
	int rc = libceph.rados_mon_command(cluster, &(const char *){ command }, 1, NULL, 0, &reply,
					   &bytes, NULL, NULL);

	if (rc == 0) {
		char *text = xasprintf("%.*s", (int)bytes, reply ?: "");
		json_object *dump = json_tokener_parse(text);

		rc = parse_map(dump, ours, map);
		json_object_put(dump);
		free(text);
	}
	libceph.rados_buffer_free(reply);
	free(command);
	return rc;
}

static int our_address(rados_t cluster, struct address *address)
{
	char *text;
	int rc = libceph.rados_getaddrs(cluster, &text);

	if (rc)
		return rc;
	*address = parse_address(text);
	free(text);
	return address->family ? 0 : -EPROTO;
}

int ceph_blocklist(struct ceph_disk *disk, const char *address, uint32_t seconds)
{
	return libceph.rados_blocklist_add(disk->cluster, (char *)address, seconds)
		       ?: libceph.rados_wait_for_latest_osdmap(disk->cluster);
}

int ceph_is_blocklisted(struct ceph_disk *disk, const char *address)
{
	struct address parsed = parse_address(address);
	struct map map = { 0 };

	return read_map(disk->cluster, 0, &parsed, &map) ?: map.lists_host || map.expiry;
}

int ceph_skip_old_blocklists(struct ceph_disk *disk, struct error *error)
{
	struct map map;
	int rc = read_map(disk->cluster, 0, &(struct address){ 0 }, &map);

	if (rc)
		return ceph_failure(disk, "read the OSD map for", rc, error);
	disk->lease.searched_epoch = map.epoch;
	return 0;
}

/* A map does not say who made an entry. A daemon's is known by how long it lasts. */
static bool is_by_a_daemon(time_t expiry, time_t since)
{
	time_t made = expiry - CEPH_BLOCKLIST_SILENT_S;

	return made >= since - CLOCK_SKEW_S && made <= time(NULL) + CLOCK_SKEW_S;
}

int ceph_search_blocklists(struct ceph_disk *disk, rados_t through, bool was_cut_off)
{
	time_t since = ceph_lease_renewed_at(disk);
	struct map map = { 0 };
	struct address ours;
	int rc = our_address(disk->cluster, &ours) ?: read_map(through, 0, &ours, &map);
	int64_t newest = map.epoch;

	while (rc == 0) {
		if (map.lists_host ||
		    (map.expiry && !(was_cut_off && is_by_a_daemon(map.expiry, since))))
			return -EBLOCKLISTED;
		if (map.epoch <= disk->lease.searched_epoch + 1 || map.made < since - CLOCK_SKEW_S)
			break;
		rc = disk->lease.ending ? -ECANCELED
					: read_map(through, map.epoch - 1, &ours, &map);
	}
	if (rc == -ENOENT)
		rc = newest && map.made < since ? 0 : -ENODATA;
	if (rc == 0 && !was_cut_off)
		disk->lease.searched_epoch = newest;
	return rc;
}
