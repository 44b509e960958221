-- Tells this file from an earlier one at the same address, so that `send` knows what it has been given.
CREATE TABLE identity (id TEXT NOT NULL) STRICT;
INSERT INTO identity VALUES (lower(hex(randomblob(16))));
