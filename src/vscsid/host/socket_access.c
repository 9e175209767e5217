#include "socket_access.h"

#include <ctype.h>
#include <grp.h>
#include <stdlib.h>
#include <unistd.h>

static bool parse_up_to(const char *text, int base, unsigned long most, unsigned *number)
{
	char *end;
	unsigned long value = strtoul(text, &end, base);

	*number = value;
	return isdigit((unsigned char)*text) && !*end && value <= most;
}

static int parse_group(const char *text, gid_t *id, struct error *error)
{
	const struct group *group = getgrnam(text);

	if (group)
		*id = group->gr_gid;
	else if (!parse_up_to(text, 10, OWN_GROUP - 1, id))
		return fail(error, EINVAL, "There is no group '%s'. Make it with groupadd.", text);
	if (geteuid() != 0 && getegid() != *id && !group_member(*id))
		return fail(error, EPERM,
			    "This user is not in the group '%s', so it cannot give sockets to it. "
			    "Add it with 'usermod -aG' and log in again, or set the service's "
			    "SupplementaryGroups=.",
			    text);
	return 0;
}

int socket_access_parse(const char *mode, const char *group, struct socket_access *access,
			struct error *error)
{
	*access = (struct socket_access){ .mode = group ? 0660 : 0600, .group = OWN_GROUP };
	if (mode && !parse_up_to(mode, 8, 0777, &access->mode))
		return fail(error, EINVAL,
			    "--socket-mode takes an octal mode such as 660, not '%s'.", mode);
	/* Only by connecting can the next daemon tell a dead one's socket from a live one's. */
	if (!(access->mode & 0200))
		return fail(error, EINVAL, "--socket-mode must let the owner write, as 660 does.");
	return group ? parse_group(group, &access->group, error) : 0;
}
