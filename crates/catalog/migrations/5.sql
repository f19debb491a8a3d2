-- This only adds a table.

-- The image that a template's build or a snapshot was last published as.
CREATE TABLE pushed_images (
    snapshot_id TEXT PRIMARY KEY REFERENCES builds ON DELETE CASCADE,
    image TEXT NOT NULL,
    pushed_at BIGINT NOT NULL
);
