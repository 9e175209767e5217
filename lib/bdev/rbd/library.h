/*
 * librbd and librados, loaded when they are first needed. Linking with them would cost every daemon
 * their memory and start-up time, and every host their packages.
 */
#pragma once

#include <rbd/librbd.h>

#include "vscsi/util.h"

// clang-format off
#define CEPH_FUNCTIONS(X) \
	X(rados_aio_cancel) \
	X(rados_aio_create_completion2) \
	X(rados_aio_get_return_value) \
	X(rados_aio_is_complete) \
	X(rados_aio_read_op_operate) \
	X(rados_aio_release) \
	X(rados_aio_rmxattr) \
	X(rados_aio_stat) \
	X(rados_aio_unlock) \
	X(rados_aio_unwatch) \
	X(rados_blocklist_add) \
	X(rados_break_lock) \
	X(rados_buffer_free) \
	X(rados_cluster_fsid) \
	X(rados_conf_get) \
	X(rados_conf_read_file) \
	X(rados_conf_set) \
	X(rados_connect) \
	X(rados_create2) \
	X(rados_create_read_op) \
	X(rados_create_write_op) \
	X(rados_decode_notify_response) \
	X(rados_free_notify_response) \
	X(rados_get_instance_id) \
	X(rados_getaddrs) \
	X(rados_getxattr) \
	X(rados_getxattrs) \
	X(rados_getxattrs_end) \
	X(rados_getxattrs_next) \
	X(rados_ioctx_create) \
	X(rados_ioctx_create2) \
	X(rados_ioctx_destroy) \
	X(rados_ioctx_get_id) \
	X(rados_list_lockers) \
	X(rados_lock_shared) \
	X(rados_mon_command) \
	X(rados_notify2) \
	X(rados_notify_ack) \
	X(rados_read_op_cmpxattr) \
	X(rados_read_op_omap_cmp) \
	X(rados_release_read_op) \
	X(rados_release_write_op) \
	X(rados_rmxattr) \
	X(rados_set_pool_full_try) \
	X(rados_setxattr) \
	X(rados_shutdown) \
	X(rados_unlock) \
	X(rados_unwatch2) \
	X(rados_wait_for_latest_osdmap) \
	X(rados_watch2) \
	X(rados_watch_check) \
	X(rados_watch_flush) \
	X(rados_write_op_assert_exists) \
	X(rados_write_op_cmpxattr) \
	X(rados_write_op_operate) \
	X(rados_write_op_setxattr) \
	X(rbd_aio_compare_and_write) \
	X(rbd_aio_create_completion) \
	X(rbd_aio_flush) \
	X(rbd_aio_get_return_value) \
	X(rbd_aio_readv) \
	X(rbd_aio_release) \
	X(rbd_aio_write_zeroes) \
	X(rbd_aio_writesame) \
	X(rbd_aio_writev) \
	X(rbd_close) \
	X(rbd_config_image_list) \
	X(rbd_config_image_list_cleanup) \
	X(rbd_diff_iterate2) \
	X(rbd_get_features) \
	X(rbd_get_id) \
	X(rbd_get_overlap) \
	X(rbd_get_size) \
	X(rbd_get_stripe_unit) \
	X(rbd_open) \
	X(rbd_open_by_id) \
	X(rbd_open_read_only) \
	X(rbd_resize2) \
	X(rbd_update_unwatch) \
	X(rbd_update_watch)
// clang-format on

extern struct ceph_functions {
#define CEPH_MEMBER(name) typeof(name) *(name);
	CEPH_FUNCTIONS(CEPH_MEMBER)
} libceph;

/* Blocks. Once it has succeeded, any thread may use `libceph`. */
int ceph_load(struct error *error);
