BEGIN TRANSACTION;
CREATE TABLE attempts (
	message_id INTEGER NOT NULL, 
	number BIGINT NOT NULL, 
	generation BIGINT NOT NULL, 
	request_id TEXT NOT NULL, 
	sent_at DOUBLE NOT NULL, 
	seconds DOUBLE, 
	http_status INTEGER, 
	code TEXT, 
	refused BOOLEAN, 
	answered_as TEXT, 
	response TEXT, 
	CONSTRAINT attempts_pk PRIMARY KEY (message_id, number), 
	CONSTRAINT attempts_message_id_fk FOREIGN KEY(message_id) REFERENCES messages (id)
);
INSERT INTO "attempts" VALUES(2,1,0,'mb-c9a363061db2c2a3a037-0',1799179841.3027523,0.00061284000003070105,200,NULL,0,NULL,'{"analysis_id": "sandbox_c491561b6899_1", "request_id": "mb-c9a363061db2c2a3a037-0", "notice": "This answer comes from a local sandbox, which analyses nothing.", "sandbox": {"colour": "green"}}');
INSERT INTO "attempts" VALUES(3,1,0,'mb-3f56f2b6b45fe4ff62bb-0',1799179841.3076685,0.00051074000020889798,409,'idempotency_conflict',1,NULL,NULL);
INSERT INTO "attempts" VALUES(4,1,0,'mb-93215d72531f0268aa53-0',1799179841.3104963,0.00018674000011742464,409,'idempotency_conflict',1,NULL,NULL);
INSERT INTO "attempts" VALUES(5,1,0,'mb-490ead48ca19b2e504d9-0',1799179841.3354602,0.00030522999986715149,409,'idempotency_conflict',1,NULL,NULL);
INSERT INTO "attempts" VALUES(6,1,0,'mb-495b147cb74a39ff9389-0',1799179841.3380199,0.00037778000023536151,503,'analysis_outcome_unknown',0,NULL,NULL);
INSERT INTO "attempts" VALUES(7,1,0,'mb-77f97a389ed2e78e1e49-0',1799179841.3666196,0.00045970000019224244,200,NULL,0,NULL,'{"analysis_id": "sandbox_c34082ce3825_3", "request_id": "mb-77f97a389ed2e78e1e49-0", "notice": "This answer comes from a local sandbox, which analyses nothing.", "sandbox": {"colour": "green"}}');
CREATE TABLE backfill_schema_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT backfill_schema_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "backfill_schema_version" VALUES('0001');
CREATE TABLE backfills (
	id INTEGER NOT NULL, 
	name TEXT NOT NULL, 
	token TEXT NOT NULL, 
	created_at DOUBLE NOT NULL, 
	base_url TEXT, 
	budget BIGINT, 
	charges BIGINT DEFAULT '0' NOT NULL, 
	wait_until DOUBLE, 
	wait_cause TEXT, 
	CONSTRAINT backfills_pk PRIMARY KEY (id), 
	CONSTRAINT backfills_unique UNIQUE (name)
);
INSERT INTO "backfills" VALUES(1,'default','0fb37aa3572ddb8c',1799179841.0740476,'https://hermes.example',100,3,NULL,NULL);
CREATE TABLE exports (
	id INTEGER NOT NULL, 
	backfill_id INTEGER NOT NULL, 
	url TEXT NOT NULL, 
	version TEXT NOT NULL, 
	revision TEXT, 
	size BIGINT NOT NULL, 
	path TEXT NOT NULL, 
	mailbox TEXT NOT NULL, 
	current BOOLEAN NOT NULL, 
	standing TEXT NOT NULL, 
	narrowed_to TEXT, 
	reader_id INTEGER, 
	CONSTRAINT exports_pk PRIMARY KEY (id), 
	CONSTRAINT exports_backfill_id_fk FOREIGN KEY(backfill_id) REFERENCES backfills (id), 
	CONSTRAINT exports_unique UNIQUE (backfill_id, url, version)
);
INSERT INTO "exports" VALUES(1,1,'s3://released/exports/empty.eml','d41d8cd98f00b204e9800998ecf8427e',NULL,0,'empty.eml','exports',1,'done',NULL,NULL);
INSERT INTO "exports" VALUES(2,1,'s3://released/exports/legal.mbox','79c6af95c6c4e2263c403ec05f9eef8b',NULL,500,'legal.mbox','legal',1,'done',NULL,NULL);
INSERT INTO "exports" VALUES(3,1,'s3://released/exports/notes.txt','58ac6e656637325cf072827749337732',NULL,8,'notes.txt','notes.txt',1,'done',NULL,NULL);
INSERT INTO "exports" VALUES(4,1,'s3://released/exports/sales/inbox.mbox','bda74cd6964d5af9276ab099f0a7dc55',NULL,1995,'sales/inbox.mbox','sales',1,'done',NULL,NULL);
CREATE TABLE files (
	id INTEGER NOT NULL, 
	backfill_id INTEGER NOT NULL, 
	export_id INTEGER NOT NULL, 
	member TEXT NOT NULL, 
	format TEXT NOT NULL, 
	state TEXT NOT NULL, 
	reason TEXT NOT NULL, 
	found BIGINT DEFAULT '0' NOT NULL, 
	messages BIGINT DEFAULT '0' NOT NULL, 
	CONSTRAINT files_pk PRIMARY KEY (id), 
	CONSTRAINT files_backfill_id_fk FOREIGN KEY(backfill_id) REFERENCES backfills (id), 
	CONSTRAINT files_export_id_fk FOREIGN KEY(export_id) REFERENCES exports (id), 
	CONSTRAINT files_unique UNIQUE (export_id, member)
);
INSERT INTO "files" VALUES(1,1,1,'','eml','read','',1,1);
INSERT INTO "files" VALUES(2,1,2,'','mbox','read','',2,2);
INSERT INTO "files" VALUES(3,1,3,'','','skipped','It is neither mail nor an archive.',0,0);
INSERT INTO "files" VALUES(4,1,4,'','mbox','read','',8,8);
CREATE TABLE messages (
	id INTEGER NOT NULL, 
	backfill_id INTEGER NOT NULL, 
	sha256 TEXT NOT NULL, 
	size BIGINT NOT NULL, 
	header_id TEXT NOT NULL, 
	date DOUBLE, 
	generation BIGINT DEFAULT '0' NOT NULL, 
	idempotency_key TEXT NOT NULL, 
	state TEXT NOT NULL, 
	reason TEXT, 
	analysis_id TEXT, 
	settled_at DOUBLE, 
	attempts BIGINT DEFAULT '0' NOT NULL, 
	doubt_since DOUBLE, 
	doubt_credential TEXT, 
	not_before DOUBLE, 
	reopenings BIGINT DEFAULT '0' NOT NULL, 
	worker_id INTEGER, 
	left_out_by INTEGER, 
	given_up_by INTEGER, 
	pack_id INTEGER, 
	pack_offset BIGINT, 
	CONSTRAINT messages_pk PRIMARY KEY (id), 
	CONSTRAINT messages_state_known CHECK (state IN ('pending', 'submitted', 'succeeded', 'rejected', 'review', 'dismissed')), 
	CONSTRAINT messages_backfill_id_fk FOREIGN KEY(backfill_id) REFERENCES backfills (id), 
	CONSTRAINT messages_unique UNIQUE (backfill_id, sha256)
);
INSERT INTO "messages" VALUES(1,1,'e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855',0,'',NULL,0,'mb1-2efa27ea75ba03e512abc9f104ab7d20a4fef0a1f2960c2e313ba244f87b8280','rejected','empty',NULL,1799179841.2772327,0,NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "messages" VALUES(2,1,'c491561b68998ae71408081fcf047e435febbfb2a0be5cbefbaf85ebfa0fcb72',206,'<made-up-0@sender.example>',1689470220.0,0,'mb1-683cb65d1bae9149ce9943058d01f1500e4212d452afa46b04a5d335a0326789','succeeded',NULL,'sandbox_c491561b6899_1',1799179841.3035157,1,NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "messages" VALUES(3,1,'77a7f087be3e0b86ecae1baae11bb1ba6edcf8e1366f17422aad7d475fd4db4e',204,'<made-up-1@sender.example>',1657902120.0,1,'mb1-64124af72e15ed4aaec9ad299ad6d7a77a3d65c134a7d8ca52a329968fe3ede1','pending',NULL,NULL,NULL,1,NULL,NULL,NULL,0,NULL,NULL,NULL,2,16);
INSERT INTO "messages" VALUES(4,1,'0c64cada8d56dd50e132f5a80f39a9d181742521f2641614e0b1185f09aa38e0',203,'<made-up-2@sender.example>',1648110960.0,0,'mb1-d26fe590bea79c18ab8a73c979f68f5e877de632d907ebb13a6c689ff6af7709','dismissed','idempotency_conflict',NULL,1799179841.463841,1,NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "messages" VALUES(5,1,'6580b78a06a5bef60df5af6fdfd19f7f825d8e79fa3b35ec800bb69185d49002',204,'<made-up-3@sender.example>',1670938020.0,0,'mb1-63a2dfa800d5d19a6d6d239fdcb7d0bd860dc3d450a7561bcc6195dc333f0bd5','review','idempotency_conflict',NULL,NULL,1,NULL,NULL,NULL,0,NULL,NULL,NULL,2,423);
INSERT INTO "messages" VALUES(6,1,'f184c90737889e4c9983fed93288bf224f60fcc3d2a0562044bc976a0d6ebf46',204,'<made-up-4@sender.example>',1670696880.0,0,'mb1-bc83d7623588d8f5668ecb5ccf7aed350e90e0bc8f4da3862c5807643cd0a4b3','review','outcome_unknown',NULL,NULL,1,1799179841.3358178,'d654a0c2c52039f6',1799179842.5147371,0,NULL,NULL,NULL,2,627);
INSERT INTO "messages" VALUES(7,1,'c34082ce38255440b598a767a320a77fad85ede4158465606cdf3e039cf5c65d',204,'<made-up-5@sender.example>',1719374340.0,0,'mb1-88c34c15f9c91573de6bf954e5954f99ac869bd4b3fc8efa7152d0f65933b0fe','succeeded',NULL,'sandbox_c34082ce3825_3',1799179841.367192,1,NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "messages" VALUES(8,1,'357b6b766fab3fce2290127831d1fdd9e6660790e69d518afd80877395303bbf',206,'<made-up-6@sender.example>',1713198420.0,0,'mb1-2a341a92c3e1c730ea3b43cf5c76d1a23ec8354ccbbcd4560a4ca21542295c30','pending',NULL,NULL,NULL,0,NULL,NULL,NULL,0,NULL,NULL,NULL,2,831);
INSERT INTO "messages" VALUES(9,1,'baa691f91225041624c68bb3517b9631d398fae26fe8150cf8f51b7eda512186',204,'<made-up-7@sender.example>',1681742760.0,0,'mb1-5378c8f417b5e89205b050ce0a35c2af39f2387c2857e8e31132188a5432d3c5','pending',NULL,NULL,NULL,0,NULL,NULL,NULL,0,NULL,NULL,NULL,2,1037);
CREATE TABLE occurrences (
	file_id INTEGER NOT NULL, 
	position BIGINT NOT NULL, 
	message_id INTEGER NOT NULL, 
	folder TEXT NOT NULL, 
	converted BOOLEAN NOT NULL, 
	incomplete BOOLEAN NOT NULL, 
	CONSTRAINT occurrences_pk PRIMARY KEY (file_id, position, message_id), 
	CONSTRAINT occurrences_file_id_fk FOREIGN KEY(file_id) REFERENCES files (id), 
	CONSTRAINT occurrences_message_id_fk FOREIGN KEY(message_id) REFERENCES messages (id)
)
 WITHOUT ROWID

;
INSERT INTO "occurrences" VALUES(1,1,1,'',0,0);
INSERT INTO "occurrences" VALUES(2,1,2,'legal',0,0);
INSERT INTO "occurrences" VALUES(2,2,3,'legal',0,0);
INSERT INTO "occurrences" VALUES(4,1,2,'inbox',0,0);
INSERT INTO "occurrences" VALUES(4,2,3,'inbox',0,0);
INSERT INTO "occurrences" VALUES(4,3,4,'inbox',0,0);
INSERT INTO "occurrences" VALUES(4,4,5,'inbox',0,0);
INSERT INTO "occurrences" VALUES(4,5,6,'inbox',0,0);
INSERT INTO "occurrences" VALUES(4,6,7,'inbox',0,0);
INSERT INTO "occurrences" VALUES(4,7,8,'inbox',0,0);
INSERT INTO "occurrences" VALUES(4,8,9,'inbox',0,0);
CREATE TABLE packs (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	backfill_id INTEGER NOT NULL, 
	size BIGINT NOT NULL, 
	writer_id INTEGER, 
	CONSTRAINT packs_backfill_id_fk FOREIGN KEY(backfill_id) REFERENCES backfills (id)
);
INSERT INTO "packs" VALUES(2,1,1225,NULL);
CREATE TABLE reviews (
	id INTEGER NOT NULL, 
	message_id INTEGER NOT NULL, 
	generation BIGINT NOT NULL, 
	reason TEXT NOT NULL, 
	action TEXT NOT NULL, 
	note TEXT NOT NULL, 
	analysis_id TEXT, 
	decided_by TEXT NOT NULL, 
	decided_at DOUBLE NOT NULL, 
	CONSTRAINT reviews_pk PRIMARY KEY (id), 
	CONSTRAINT reviews_message_id_fk FOREIGN KEY(message_id) REFERENCES messages (id)
);
INSERT INTO "reviews" VALUES(1,3,0,'idempotency_conflict','resubmit','agreed with support',NULL,'analyst@worker',1799179841.4475594);
INSERT INTO "reviews" VALUES(2,4,0,'idempotency_conflict','dismiss','a newsletter',NULL,'analyst@worker',1799179841.463841);
CREATE TABLE runs (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	backfill_id INTEGER NOT NULL, 
	source TEXT NOT NULL, 
	host TEXT NOT NULL, 
	base_url TEXT NOT NULL, 
	credential TEXT NOT NULL, 
	cache_url TEXT NOT NULL, 
	rate DOUBLE, 
	max_concurrency INTEGER NOT NULL, 
	max_messages BIGINT, 
	started_at DOUBLE NOT NULL, 
	expires_at DOUBLE NOT NULL, 
	ended_at DOUBLE, 
	scanning BOOLEAN NOT NULL, 
	ending TEXT, 
	detail TEXT, 
	charges BIGINT DEFAULT '0' NOT NULL, 
	charges_before BIGINT DEFAULT '0' NOT NULL, 
	found BIGINT DEFAULT '0' NOT NULL, 
	finished BIGINT DEFAULT '0' NOT NULL, 
	bytes_to_read BIGINT DEFAULT '0' NOT NULL, 
	bytes_read BIGINT DEFAULT '0' NOT NULL, 
	CONSTRAINT runs_backfill_id_fk FOREIGN KEY(backfill_id) REFERENCES backfills (id)
);
INSERT INTO "runs" VALUES(1,1,'s3://released/exports/','worker','https://hermes.example','d654a0c2c52039f6','s3://released/cache/0fb37aa3572ddb8c',NULL,1,3,1799179841.1556995,1799179841.417779,1799179841.417779,0,NULL,NULL,3,0,8,6,2503,2503);
CREATE TABLE workers (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	run_id INTEGER NOT NULL, 
	expires_at DOUBLE NOT NULL, 
	busy BOOLEAN NOT NULL, 
	slots BIGINT DEFAULT '0' NOT NULL, 
	syncs BIGINT DEFAULT '0' NOT NULL, 
	CONSTRAINT workers_run_id_fk FOREIGN KEY(run_id) REFERENCES runs (id)
);
CREATE INDEX exports_by_standing ON exports (backfill_id, standing);
CREATE INDEX messages_by_pack ON messages (pack_id) WHERE pack_id IS NOT NULL;
CREATE INDEX messages_by_state ON messages (backfill_id, state, doubt_since, id);
CREATE INDEX messages_lost ON messages (backfill_id) WHERE state = 'pending' AND pack_id IS NULL;
CREATE INDEX runs_by_lease ON runs (backfill_id, expires_at);
CREATE INDEX files_by_state ON files (backfill_id, state, messages, found);
CREATE INDEX occurrences_by_message ON occurrences (message_id);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('runs',1);
INSERT INTO "sqlite_sequence" VALUES('workers',1);
INSERT INTO "sqlite_sequence" VALUES('packs',2);
COMMIT;
