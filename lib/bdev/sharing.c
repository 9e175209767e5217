/* Fences among the users of storage: carries each call to the devices at the bottom of a stack. */
#include "vscsi/sharing.h"

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core.h"
#include "marks.h"
#include "vscsi/bdev/hosts.h"

#define MARK_VERSION "1."
#define TO_THE_END   UINT64_MAX

struct extent {
	struct bdev *bdev;
	uint64_t first_byte, end_byte;
};

struct bdev_user {
	struct bdev *bdev;
	uuid_t local_id, layout, group;
	unsigned extent_count;
	struct extent *extents;
	struct bdev_holder *holder; /* NULL unless it follows moves by itself */
	struct refcount rejoins;
};

/* ---- Users ---- */

/* Only partitions are followed exactly: any other stacked device counts as all of its bases. */
static unsigned find_extents(struct extent here, struct extent *found)
{
	const struct bdev_driver *driver = here.bdev->driver;
	uint64_t offset_blocks, block_size = here.bdev->block_size;
	struct bdev *base = bdev_partition_base(here.bdev, &offset_blocks);
	unsigned count = 0;

	if (base) {
		uint64_t offset = offset_blocks * block_size;
		uint64_t end = MIN(here.end_byte, here.bdev->nblocks * block_size);

		return find_extents((struct extent){ base, offset + here.first_byte, offset + end },
				    found);
	}
	if (driver->marks && found)
		*found = here;
	count += driver->marks != NULL;
	if (driver->guards_bases)
		return count;
	for (unsigned i = 0; (base = bdev_base(here.bdev, i)); i++)
		count += find_extents((struct extent){ base, 0, TO_THE_END },
				      found ? found + count : NULL);
	return count;
}

static void describe(struct bdev_user *user, struct bdev *bdev)
{
	struct extent whole = { bdev, 0, TO_THE_END };
	struct bdev *base = bdev_partition_base(bdev, NULL);
	char host[HOST_NAME_MAX + 1] = "";

	user->bdev = bdev;
	user->extents = xalloc((find_extents(whole, NULL) + 1) * sizeof(*user->extents));
	user->extent_count = find_extents(whole, user->extents);
	gethostname(host, sizeof(host));
	bdev_derive_uuid(user->local_id, bdev->uuid, "in %s on %s", bdev_instance(), host);
	uuid_copy(user->group, user->local_id);
	if (base)
		bdev_derive_uuid(user->layout, base->uuid, "parts of %" PRIu64,
				 bdev->nblocks * bdev->block_size);
	else
		uuid_copy(user->layout, bdev->uuid);
}

struct bdev_user *bdev_user_create(struct bdev *bdev)
{
	struct bdev_user *user = xalloc(sizeof(*user));

	describe(user, bdev);
	return user;
}

void bdev_user_free(struct bdev_user *user)
{
	free(user->extents);
	free(user);
}

struct bdev_user *bdev_user_renew(struct bdev_user *user)
{
	struct bdev_user *former = xalloc(sizeof(*former));

	*former = *user;
	describe(user, user->bdev);
	return former;
}

void bdev_user_move(struct bdev_user *user, struct bdev *successor)
{
	user->bdev = successor;
}

bool bdev_user_needs_marks(const struct bdev_user *user)
{
	return user->extent_count;
}

bool bdev_user_shares(const struct bdev_user *user)
{
	for (unsigned i = 0; i < user->extent_count; i++)
		if (user->extents[i].bdev->driver->marks->is_shared(user->extents[i].bdev))
			return true;
	return false;
}

bool bdev_is_shared(struct bdev *bdev)
{
	struct bdev_user *user = bdev_user_create(bdev);
	bool shared = bdev->compare != BDEV_COMPARE_BY_CALLER || bdev_user_shares(user);

	bdev_user_free(user);
	return shared;
}

const struct bdev_host_ops *bdev_host_ops(const struct bdev *bdev)
{
	return bdev->driver->hosts;
}

const unsigned char *bdev_user_local_id(const struct bdev_user *user)
{
	return user->local_id;
}

const unsigned char *bdev_user_layout(const struct bdev_user *user)
{
	return user->layout;
}

void bdev_user_set_group(struct bdev_user *user, const uuid_t group)
{
	uuid_copy(user->group, group);
}

/* ---- Marks ---- */

char *bdev_mark_text(const struct bdev_mark *mark)
{
	char user[UUID_STR_LEN];

	uuid_unparse_lower(mark->user, user);
	return xasprintf(MARK_VERSION "%s.%" PRIx64 ".%" PRIx64, user, mark->first_byte,
			 mark->end_byte);
}

bool bdev_mark_is_rival(const struct bdev_mark *mark, const char *text)
{
	const char *field = text + strlen(MARK_VERSION);
	uint64_t first_byte, end_byte;
	uuid_t user;
	char *rest;

	if (strncmp(text, MARK_VERSION, strlen(MARK_VERSION)) != 0 ||
	    strlen(field) < UUID_STR_LEN || uuid_parse_range(field, field + UUID_STR_LEN - 1, user))
		return true;
	first_byte = strtoull(field + UUID_STR_LEN, &rest, 16);
	if (*rest != '.')
		return true;
	end_byte = strtoull(rest + 1, NULL, 16);
	return uuid_compare(user, mark->user) != 0 && first_byte < mark->end_byte &&
	       mark->first_byte < end_byte;
}

static struct bdev_mark mark_of(const struct bdev_user *user, const struct extent *extent,
				enum bdev_mark_kind kind)
{
	struct bdev_mark mark = { kind, .first_byte = extent->first_byte,
				  .end_byte = extent->end_byte };
	char device[UUID_STR_LEN];

	uuid_copy(mark.group, user->group);
	uuid_copy(mark.local_id, user->local_id);
	uuid_unparse_lower(user->bdev->uuid, device);
	bdev_derive_uuid(mark.user, user->group, "user of %s", device);
	return mark;
}

static int set_marks(const struct bdev_user *user, enum bdev_mark_kind kind, struct error *error)
{
	int rc = 0;

	for (unsigned i = 0; i < user->extent_count; i++) {
		const struct extent *extent = &user->extents[i];
		struct bdev_mark mark = mark_of(user, extent, kind);

		rc = rc ?: extent->bdev->driver->marks->set(extent->bdev, &mark, error);
	}
	return rc;
}

static void clear_marks(const struct bdev_user *user, enum bdev_mark_kind kind)
{
	for (unsigned i = 0; i < user->extent_count; i++) {
		const struct extent *extent = &user->extents[i];
		struct bdev_mark mark = mark_of(user, extent, kind);

		extent->bdev->driver->marks->clear(extent->bdev, &mark);
	}
}

static int find_rival(const struct bdev_user *user, enum bdev_mark_kind kind, bool *is_set,
		      struct error *error)
{
	bool ignored = false;
	int rc = 0;

	for (unsigned i = 0; i < user->extent_count; i++) {
		const struct extent *extent = &user->extents[i];
		struct bdev_mark mark = mark_of(user, extent, kind);
		const struct bdev_mark_ops *ops = extent->bdev->driver->marks;

		rc = rc ?: ops->find_rival(extent->bdev, &mark, is_set ?: &ignored, error);
	}
	return rc;
}

int bdev_join(struct bdev_user *user, bool *has_fence, struct error *error)
{
	/*
	 * Looks first too, or a user that keeps trying would get the holder's next fence refused.
	 */
	int rc = find_rival(user, BDEV_MARK_FENCED, has_fence, error);

	rc = rc ?: set_marks(user, BDEV_MARK_IN_USE, error);
	rc = rc ?: find_rival(user, BDEV_MARK_FENCED, has_fence, error);
	if (rc == -EBUSY)
		bdev_leave(user);
	return rc;
}

void bdev_leave(struct bdev_user *user)
{
	clear_marks(user, BDEV_MARK_IN_USE);
}

int bdev_fence(struct bdev_user *user, struct error *error)
{
	return set_marks(user, BDEV_MARK_FENCED, error)
		       ?: find_rival(user, BDEV_MARK_IN_USE, NULL, error);
}

void bdev_unfence(struct bdev_user *user)
{
	clear_marks(user, BDEV_MARK_FENCED);
}

/* ---- Holders that know nothing of fences ---- */

static int join_alone(struct bdev_user *user, struct error *error)
{
	int rc = bdev_join(user, NULL, error);

	if (rc == 0 && find_rival(user, BDEV_MARK_IN_USE, NULL, NULL) == -EBUSY)
		return fail(error, EBUSY,
			    "The storage of '%s' is in use through another disk or daemon. Remove "
			    "that user first.",
			    user->bdev->name);
	return rc;
}

static struct bdev_user *hold_and_join(struct bdev *bdev, struct bdev_holder *holder, bool alone,
				       struct error *error)
{
	struct bdev_user *user;
	int rc = 0;

	if ((alone ? bdev_hold_to_overwrite : bdev_hold)(bdev, holder, error))
		return NULL;
	user = bdev_user_create(bdev);
	user->holder = holder;
	if (bdev_user_needs_marks(user))
		WITHOUT_CONTROL_LOCK(rc = alone ? join_alone(user, error)
						: bdev_join(user, NULL, error));
	if (rc == 0 && bdev_find(bdev->name, NULL) != bdev)
		rc = fail(error, ENODEV, "'%s' is being deleted.", bdev->name);
	if (rc) {
		bdev_release_unfenced(user);
		return NULL;
	}
	holder->user = user;
	return user;
}

struct bdev_user *bdev_hold_unfenced(struct bdev *bdev, struct bdev_holder *holder,
				     struct error *error)
{
	return hold_and_join(bdev, holder, false, error);
}

struct bdev_user *bdev_hold_alone(struct bdev *bdev, struct bdev_holder *holder,
				  struct error *error)
{
	return hold_and_join(bdev, holder, true, error);
}

void bdev_user_rejoin(struct bdev_user *user)
{
	struct bdev_user *former = bdev_user_renew(user);
	struct error error;
	int rc;

	refcount_get(&user->rejoins);
	WITHOUT_CONTROL_LOCK(bdev_leave(former); rc = bdev_join(user, NULL, &error));
	if (rc)
		log_error("%s: other daemons cannot tell that it is in use. %s", user->bdev->name,
			  error.text);
	refcount_put(&user->rejoins);
	bdev_user_free(former);
}

void bdev_user_follow_moves(struct bdev_user *user, struct bdev_holder *holder)
{
	user->holder = holder;
	holder->user = user;
}

static void stop_using(struct bdev_user *user)
{
	if (user->holder)
		user->holder->user = NULL;
	if (refcount_read(&user->rejoins))
		refcount_drain(&user->rejoins);
	if (bdev_user_needs_marks(user))
		WITHOUT_CONTROL_LOCK(bdev_leave(user));
}

void bdev_user_end(struct bdev_user *user)
{
	stop_using(user);
	bdev_user_free(user);
}

void bdev_release_unfenced(struct bdev_user *user)
{
	stop_using(user);
	bdev_release_holder(user->bdev, user->holder);
	bdev_user_free(user);
}
