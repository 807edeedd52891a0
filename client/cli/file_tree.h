/* Making small files below a folder. */
#pragma once

struct file_tree {
    const char *root;
    int error; /* The errno of the first call that failed. */
};

/* Each `path` starts with a slash. The folders above it are made too, `root` among them. */
void file_tree_make_folder(struct file_tree *tree, const char *path);
void file_tree_link(struct file_tree *tree, const char *path, const char *target);
/* A read-only file, which gets a newline at its end. */
__attribute__((format(printf, 3, 4))) void file_tree_write(struct file_tree *tree, const char *path,
                                                           const char *format, ...);
