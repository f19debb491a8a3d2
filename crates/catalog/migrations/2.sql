-- Where a blob is kept besides this host's disk, as JSON. A row goes when nothing needs the blob.
CREATE TABLE locations (
    blob_id TEXT PRIMARY KEY,
    location TEXT NOT NULL
);

-- The snapshots whose roots in the store are behind the catalog: new, renamed, paused as, resumed or deleted.
-- `changes` is new at each change, so that a change made while a root is being written is not taken for done.
CREATE TABLE unstored (
    snapshot_id TEXT PRIMARY KEY,
    changes BIGINT NOT NULL
);

-- Triggers fill it, so that no query can forget to. Triggers alone are in SQLite's dialect.
CREATE VIEW changed AS SELECT snapshot_id FROM unstored;
CREATE TRIGGER note_change INSTEAD OF INSERT ON changed BEGIN
    UPDATE unstored SET changes = random() WHERE snapshot_id = NEW.snapshot_id;
    INSERT INTO unstored SELECT NEW.snapshot_id, random() WHERE NOT EXISTS (SELECT 1 FROM unstored WHERE snapshot_id = NEW.snapshot_id);
END;

CREATE TRIGGER snapshot_added AFTER INSERT ON snapshots BEGIN INSERT INTO changed VALUES (NEW.id); END;
CREATE TRIGGER snapshot_removed AFTER DELETE ON snapshots BEGIN INSERT INTO changed VALUES (OLD.id); END;
CREATE TRIGGER build_added AFTER INSERT ON builds BEGIN INSERT INTO changed VALUES (NEW.snapshot_id); END;
CREATE TRIGGER build_removed AFTER DELETE ON builds BEGIN INSERT INTO changed VALUES (OLD.snapshot_id); END;
CREATE TRIGGER tag_added AFTER INSERT ON tags BEGIN INSERT INTO changed VALUES (NEW.snapshot_id); END;
CREATE TRIGGER tag_removed AFTER DELETE ON tags BEGIN INSERT INTO changed VALUES (OLD.snapshot_id); END;
CREATE TRIGGER tag_moved AFTER UPDATE ON tags BEGIN INSERT INTO changed VALUES (OLD.snapshot_id), (NEW.snapshot_id); END;
CREATE TRIGGER pause_began AFTER INSERT ON sandboxes WHEN NEW.state = 'paused'
BEGIN INSERT INTO changed VALUES (NEW.snapshot_id); END;
CREATE TRIGGER pause_ended AFTER DELETE ON sandboxes WHEN OLD.state = 'paused'
BEGIN INSERT INTO changed VALUES (OLD.snapshot_id); END;
