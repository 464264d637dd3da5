CREATE TABLE public.attempts (
    message_id bigint NOT NULL,
    number bigint NOT NULL,
    generation bigint NOT NULL,
    request_id text NOT NULL,
    sent_at double precision NOT NULL,
    seconds double precision,
    http_status integer,
    code text,
    refused boolean,
    answered_as text,
    response text
);
CREATE TABLE public.backfill_schema_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE public.backfills (
    id bigint NOT NULL,
    name text NOT NULL,
    token text NOT NULL,
    created_at double precision NOT NULL,
    base_url text,
    budget bigint,
    charges bigint DEFAULT '0'::bigint NOT NULL,
    wait_until double precision,
    wait_cause text
);
CREATE SEQUENCE public.backfills_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.backfills_id_seq OWNED BY public.backfills.id;
CREATE TABLE public.exports (
    id bigint NOT NULL,
    backfill_id bigint NOT NULL,
    url text NOT NULL,
    version text NOT NULL,
    revision text,
    size bigint NOT NULL,
    path text NOT NULL,
    mailbox text NOT NULL,
    current boolean NOT NULL,
    standing text NOT NULL,
    narrowed_to text,
    reader_id bigint
);
CREATE SEQUENCE public.exports_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.exports_id_seq OWNED BY public.exports.id;
CREATE TABLE public.files (
    id bigint NOT NULL,
    backfill_id bigint NOT NULL,
    export_id bigint NOT NULL,
    member text NOT NULL,
    format text NOT NULL,
    state text NOT NULL,
    reason text NOT NULL,
    found bigint DEFAULT '0'::bigint NOT NULL,
    messages bigint DEFAULT '0'::bigint NOT NULL
);
CREATE SEQUENCE public.files_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.files_id_seq OWNED BY public.files.id;
CREATE TABLE public.messages (
    id bigint NOT NULL,
    backfill_id bigint NOT NULL,
    sha256 text NOT NULL,
    size bigint NOT NULL,
    header_id text NOT NULL,
    date double precision,
    generation bigint DEFAULT '0'::bigint NOT NULL,
    idempotency_key text NOT NULL,
    state text NOT NULL,
    reason text,
    analysis_id text,
    settled_at double precision,
    attempts bigint DEFAULT '0'::bigint NOT NULL,
    doubt_since double precision,
    doubt_credential text,
    not_before double precision,
    reopenings bigint DEFAULT '0'::bigint NOT NULL,
    worker_id bigint,
    left_out_by bigint,
    given_up_by bigint,
    pack_id bigint,
    pack_offset bigint,
    CONSTRAINT messages_state_known CHECK ((state = ANY (ARRAY['pending'::text, 'submitted'::text, 'succeeded'::text, 'rejected'::text, 'review'::text, 'dismissed'::text])))
);
CREATE SEQUENCE public.messages_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.messages_id_seq OWNED BY public.messages.id;
CREATE TABLE public.occurrences (
    file_id bigint NOT NULL,
    "position" bigint NOT NULL,
    message_id bigint NOT NULL,
    folder text NOT NULL,
    converted boolean NOT NULL,
    incomplete boolean NOT NULL
);
CREATE TABLE public.packs (
    id bigint NOT NULL,
    backfill_id bigint NOT NULL,
    size bigint NOT NULL,
    writer_id bigint
);
CREATE SEQUENCE public.packs_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.packs_id_seq OWNED BY public.packs.id;
CREATE TABLE public.reviews (
    id bigint NOT NULL,
    message_id bigint NOT NULL,
    generation bigint NOT NULL,
    reason text NOT NULL,
    action text NOT NULL,
    note text NOT NULL,
    analysis_id text,
    decided_by text NOT NULL,
    decided_at double precision NOT NULL
);
CREATE SEQUENCE public.reviews_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.reviews_id_seq OWNED BY public.reviews.id;
CREATE TABLE public.runs (
    id bigint NOT NULL,
    backfill_id bigint NOT NULL,
    source text NOT NULL,
    host text NOT NULL,
    base_url text NOT NULL,
    credential text NOT NULL,
    cache_url text NOT NULL,
    rate double precision,
    max_concurrency integer NOT NULL,
    max_messages bigint,
    started_at double precision NOT NULL,
    expires_at double precision NOT NULL,
    ended_at double precision,
    scanning boolean NOT NULL,
    ending text,
    detail text,
    charges bigint DEFAULT '0'::bigint NOT NULL,
    charges_before bigint DEFAULT '0'::bigint NOT NULL,
    found bigint DEFAULT '0'::bigint NOT NULL,
    finished bigint DEFAULT '0'::bigint NOT NULL,
    bytes_to_read bigint DEFAULT '0'::bigint NOT NULL,
    bytes_read bigint DEFAULT '0'::bigint NOT NULL
);
CREATE SEQUENCE public.runs_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.runs_id_seq OWNED BY public.runs.id;
CREATE TABLE public.workers (
    id bigint NOT NULL,
    run_id bigint NOT NULL,
    expires_at double precision NOT NULL,
    busy boolean NOT NULL,
    slots bigint DEFAULT '0'::bigint NOT NULL,
    syncs bigint DEFAULT '0'::bigint NOT NULL
);
CREATE SEQUENCE public.workers_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.workers_id_seq OWNED BY public.workers.id;
ALTER TABLE ONLY public.backfills ALTER COLUMN id SET DEFAULT nextval('public.backfills_id_seq'::regclass);
ALTER TABLE ONLY public.exports ALTER COLUMN id SET DEFAULT nextval('public.exports_id_seq'::regclass);
ALTER TABLE ONLY public.files ALTER COLUMN id SET DEFAULT nextval('public.files_id_seq'::regclass);
ALTER TABLE ONLY public.messages ALTER COLUMN id SET DEFAULT nextval('public.messages_id_seq'::regclass);
ALTER TABLE ONLY public.packs ALTER COLUMN id SET DEFAULT nextval('public.packs_id_seq'::regclass);
ALTER TABLE ONLY public.reviews ALTER COLUMN id SET DEFAULT nextval('public.reviews_id_seq'::regclass);
ALTER TABLE ONLY public.runs ALTER COLUMN id SET DEFAULT nextval('public.runs_id_seq'::regclass);
ALTER TABLE ONLY public.workers ALTER COLUMN id SET DEFAULT nextval('public.workers_id_seq'::regclass);
INSERT INTO public.attempts VALUES (2, 1, 0, 'mb-577899b0f2b3b4cf9e62-0', 1799179842.4781253, 0.0006812700003138161, 200, NULL, false, NULL, '{"analysis_id": "sandbox_c491561b6899_1", "request_id": "mb-577899b0f2b3b4cf9e62-0", "notice": "This answer comes from a local sandbox, which analyses nothing.", "sandbox": {"colour": "green"}}');
INSERT INTO public.attempts VALUES (3, 1, 0, 'mb-2dabd3f0807d5bb029d5-0', 1799179842.485848, 0.00032936000025074463, 409, 'idempotency_conflict', true, NULL, NULL);
INSERT INTO public.attempts VALUES (4, 1, 0, 'mb-a42f5d8dd1f6fa1fda6f-0', 1799179842.4930027, 0.00022747000002709683, 409, 'idempotency_conflict', true, NULL, NULL);
INSERT INTO public.attempts VALUES (5, 1, 0, 'mb-3e913463a666e0f04a8b-0', 1799179842.5656688, 0.0003656200001387333, 409, 'idempotency_conflict', true, NULL, NULL);
INSERT INTO public.attempts VALUES (6, 1, 0, 'mb-18cfaebf56f0faca7469-0', 1799179842.571775, 0.0005526300001292839, 503, 'analysis_outcome_unknown', false, NULL, NULL);
INSERT INTO public.attempts VALUES (7, 1, 0, 'mb-2e42c7551dcce21f94ec-0', 1799179842.6033497, 0.0004780099998242804, 200, NULL, false, NULL, '{"analysis_id": "sandbox_c34082ce3825_3", "request_id": "mb-2e42c7551dcce21f94ec-0", "notice": "This answer comes from a local sandbox, which analyses nothing.", "sandbox": {"colour": "green"}}');
INSERT INTO public.backfill_schema_version VALUES ('0001');
INSERT INTO public.backfills VALUES (1, 'default', '92ab03587c57e563', 1799179842.20991, 'https://hermes.example', 100, 3, NULL, NULL);
INSERT INTO public.exports VALUES (1, 1, 's3://released/exports/empty.eml', 'd41d8cd98f00b204e9800998ecf8427e', NULL, 0, 'empty.eml', 'exports', true, 'done', NULL, NULL);
INSERT INTO public.exports VALUES (2, 1, 's3://released/exports/legal.mbox', '79c6af95c6c4e2263c403ec05f9eef8b', NULL, 500, 'legal.mbox', 'legal', true, 'done', NULL, NULL);
INSERT INTO public.exports VALUES (3, 1, 's3://released/exports/notes.txt', '58ac6e656637325cf072827749337732', NULL, 8, 'notes.txt', 'notes.txt', true, 'done', NULL, NULL);
INSERT INTO public.exports VALUES (4, 1, 's3://released/exports/sales/inbox.mbox', 'bda74cd6964d5af9276ab099f0a7dc55', NULL, 1995, 'sales/inbox.mbox', 'sales', true, 'done', NULL, NULL);
INSERT INTO public.files VALUES (1, 1, 1, '', 'eml', 'read', '', 1, 1);
INSERT INTO public.files VALUES (2, 1, 2, '', 'mbox', 'read', '', 2, 2);
INSERT INTO public.files VALUES (3, 1, 3, '', '', 'skipped', 'It is neither mail nor an archive.', 0, 0);
INSERT INTO public.files VALUES (4, 1, 4, '', 'mbox', 'read', '', 8, 8);
INSERT INTO public.messages VALUES (1, 1, 'e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855', 0, '', NULL, 0, 'mb1-2efa27ea75ba03e512abc9f104ab7d20a4fef0a1f2960c2e313ba244f87b8280', 'rejected', 'empty', NULL, 1799179842.432964, 0, NULL, NULL, NULL, 0, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.messages VALUES (7, 1, 'c34082ce38255440b598a767a320a77fad85ede4158465606cdf3e039cf5c65d', 204, '<made-up-5@sender.example>', 1719374340, 0, 'mb1-88c34c15f9c91573de6bf954e5954f99ac869bd4b3fc8efa7152d0f65933b0fe', 'succeeded', NULL, 'sandbox_c34082ce3825_3', 1799179842.603908, 1, NULL, NULL, NULL, 0, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.messages VALUES (2, 1, 'c491561b68998ae71408081fcf047e435febbfb2a0be5cbefbaf85ebfa0fcb72', 206, '<made-up-0@sender.example>', 1689470220, 0, 'mb1-683cb65d1bae9149ce9943058d01f1500e4212d452afa46b04a5d335a0326789', 'succeeded', NULL, 'sandbox_c491561b6899_1', 1799179842.479044, 1, NULL, NULL, NULL, 0, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.messages VALUES (5, 1, '6580b78a06a5bef60df5af6fdfd19f7f825d8e79fa3b35ec800bb69185d49002', 204, '<made-up-3@sender.example>', 1670938020, 0, 'mb1-63a2dfa800d5d19a6d6d239fdcb7d0bd860dc3d450a7561bcc6195dc333f0bd5', 'review', 'idempotency_conflict', NULL, NULL, 1, NULL, NULL, NULL, 0, NULL, NULL, NULL, 2, 423);
INSERT INTO public.messages VALUES (6, 1, 'f184c90737889e4c9983fed93288bf224f60fcc3d2a0562044bc976a0d6ebf46', 204, '<made-up-4@sender.example>', 1670696880, 0, 'mb1-bc83d7623588d8f5668ecb5ccf7aed350e90e0bc8f4da3862c5807643cd0a4b3', 'review', 'outcome_unknown', NULL, NULL, 1, 1799179842.566233, 'd654a0c2c52039f6', 1799179843.6544423, 0, NULL, NULL, NULL, 2, 627);
INSERT INTO public.messages VALUES (8, 1, '357b6b766fab3fce2290127831d1fdd9e6660790e69d518afd80877395303bbf', 206, '<made-up-6@sender.example>', 1713198420, 0, 'mb1-2a341a92c3e1c730ea3b43cf5c76d1a23ec8354ccbbcd4560a4ca21542295c30', 'pending', NULL, NULL, NULL, 0, NULL, NULL, NULL, 0, NULL, NULL, NULL, 2, 831);
INSERT INTO public.messages VALUES (9, 1, 'baa691f91225041624c68bb3517b9631d398fae26fe8150cf8f51b7eda512186', 204, '<made-up-7@sender.example>', 1681742760, 0, 'mb1-5378c8f417b5e89205b050ce0a35c2af39f2387c2857e8e31132188a5432d3c5', 'pending', NULL, NULL, NULL, 0, NULL, NULL, NULL, 0, NULL, NULL, NULL, 2, 1037);
INSERT INTO public.messages VALUES (3, 1, '77a7f087be3e0b86ecae1baae11bb1ba6edcf8e1366f17422aad7d475fd4db4e', 204, '<made-up-1@sender.example>', 1657902120, 1, 'mb1-64124af72e15ed4aaec9ad299ad6d7a77a3d65c134a7d8ca52a329968fe3ede1', 'pending', NULL, NULL, NULL, 1, NULL, NULL, NULL, 0, NULL, NULL, NULL, 2, 16);
INSERT INTO public.messages VALUES (4, 1, '0c64cada8d56dd50e132f5a80f39a9d181742521f2641614e0b1185f09aa38e0', 203, '<made-up-2@sender.example>', 1648110960, 0, 'mb1-d26fe590bea79c18ab8a73c979f68f5e877de632d907ebb13a6c689ff6af7709', 'dismissed', 'idempotency_conflict', NULL, 1799179842.832644, 1, NULL, NULL, NULL, 0, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.occurrences VALUES (1, 1, 1, '', false, false);
INSERT INTO public.occurrences VALUES (2, 1, 2, 'legal', false, false);
INSERT INTO public.occurrences VALUES (2, 2, 3, 'legal', false, false);
INSERT INTO public.occurrences VALUES (4, 1, 2, 'inbox', false, false);
INSERT INTO public.occurrences VALUES (4, 2, 3, 'inbox', false, false);
INSERT INTO public.occurrences VALUES (4, 3, 4, 'inbox', false, false);
INSERT INTO public.occurrences VALUES (4, 4, 5, 'inbox', false, false);
INSERT INTO public.occurrences VALUES (4, 5, 6, 'inbox', false, false);
INSERT INTO public.occurrences VALUES (4, 6, 7, 'inbox', false, false);
INSERT INTO public.occurrences VALUES (4, 7, 8, 'inbox', false, false);
INSERT INTO public.occurrences VALUES (4, 8, 9, 'inbox', false, false);
INSERT INTO public.packs VALUES (2, 1, 1225, NULL);
INSERT INTO public.reviews VALUES (1, 3, 0, 'idempotency_conflict', 'resubmit', 'agreed with support', NULL, 'analyst@worker', 1799179842.727901);
INSERT INTO public.reviews VALUES (2, 4, 0, 'idempotency_conflict', 'dismiss', 'a newsletter', NULL, 'analyst@worker', 1799179842.832644);
INSERT INTO public.runs VALUES (1, 1, 's3://released/exports/', 'worker', 'https://hermes.example', 'd654a0c2c52039f6', 's3://released/cache/92ab03587c57e563', NULL, 1, 3, 1799179842.27725, 1799179842.680029, 1799179842.680029, false, NULL, NULL, 3, 0, 8, 6, 2503, 2503);
SELECT pg_catalog.setval('public.backfills_id_seq', 1, true);
SELECT pg_catalog.setval('public.exports_id_seq', 4, true);
SELECT pg_catalog.setval('public.files_id_seq', 4, true);
SELECT pg_catalog.setval('public.messages_id_seq', 9, true);
SELECT pg_catalog.setval('public.packs_id_seq', 2, true);
SELECT pg_catalog.setval('public.reviews_id_seq', 2, true);
SELECT pg_catalog.setval('public.runs_id_seq', 1, true);
SELECT pg_catalog.setval('public.workers_id_seq', 1, true);
ALTER TABLE ONLY public.attempts
    ADD CONSTRAINT attempts_pk PRIMARY KEY (message_id, number);
ALTER TABLE ONLY public.backfill_schema_version
    ADD CONSTRAINT backfill_schema_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY public.backfills
    ADD CONSTRAINT backfills_pk PRIMARY KEY (id);
ALTER TABLE ONLY public.backfills
    ADD CONSTRAINT backfills_unique UNIQUE (name);
ALTER TABLE ONLY public.exports
    ADD CONSTRAINT exports_pk PRIMARY KEY (id);
ALTER TABLE ONLY public.exports
    ADD CONSTRAINT exports_unique UNIQUE (backfill_id, url, version);
ALTER TABLE ONLY public.files
    ADD CONSTRAINT files_pk PRIMARY KEY (id);
ALTER TABLE ONLY public.files
    ADD CONSTRAINT files_unique UNIQUE (export_id, member);
ALTER TABLE ONLY public.messages
    ADD CONSTRAINT messages_pk PRIMARY KEY (id);
ALTER TABLE ONLY public.messages
    ADD CONSTRAINT messages_unique UNIQUE (backfill_id, sha256);
ALTER TABLE ONLY public.occurrences
    ADD CONSTRAINT occurrences_pk PRIMARY KEY (file_id, "position", message_id);
ALTER TABLE ONLY public.packs
    ADD CONSTRAINT packs_pk PRIMARY KEY (id);
ALTER TABLE ONLY public.reviews
    ADD CONSTRAINT reviews_pk PRIMARY KEY (id);
ALTER TABLE ONLY public.runs
    ADD CONSTRAINT runs_pk PRIMARY KEY (id);
ALTER TABLE ONLY public.workers
    ADD CONSTRAINT workers_pk PRIMARY KEY (id);
CREATE INDEX exports_by_standing ON public.exports USING btree (backfill_id, standing);
CREATE INDEX files_by_state ON public.files USING btree (backfill_id, state, messages, found);
CREATE INDEX messages_by_pack ON public.messages USING btree (pack_id) WHERE (pack_id IS NOT NULL);
CREATE INDEX messages_by_state ON public.messages USING btree (backfill_id, state, doubt_since, id);
CREATE INDEX messages_lost ON public.messages USING btree (backfill_id) WHERE ((state = 'pending'::text) AND (pack_id IS NULL));
CREATE INDEX occurrences_by_message ON public.occurrences USING btree (message_id);
CREATE INDEX runs_by_lease ON public.runs USING btree (backfill_id, expires_at);
ALTER TABLE ONLY public.attempts
    ADD CONSTRAINT attempts_message_id_fk FOREIGN KEY (message_id) REFERENCES public.messages(id);
ALTER TABLE ONLY public.exports
    ADD CONSTRAINT exports_backfill_id_fk FOREIGN KEY (backfill_id) REFERENCES public.backfills(id);
ALTER TABLE ONLY public.files
    ADD CONSTRAINT files_backfill_id_fk FOREIGN KEY (backfill_id) REFERENCES public.backfills(id);
ALTER TABLE ONLY public.files
    ADD CONSTRAINT files_export_id_fk FOREIGN KEY (export_id) REFERENCES public.exports(id);
ALTER TABLE ONLY public.messages
    ADD CONSTRAINT messages_backfill_id_fk FOREIGN KEY (backfill_id) REFERENCES public.backfills(id);
ALTER TABLE ONLY public.occurrences
    ADD CONSTRAINT occurrences_file_id_fk FOREIGN KEY (file_id) REFERENCES public.files(id);
ALTER TABLE ONLY public.occurrences
    ADD CONSTRAINT occurrences_message_id_fk FOREIGN KEY (message_id) REFERENCES public.messages(id);
ALTER TABLE ONLY public.packs
    ADD CONSTRAINT packs_backfill_id_fk FOREIGN KEY (backfill_id) REFERENCES public.backfills(id);
ALTER TABLE ONLY public.reviews
    ADD CONSTRAINT reviews_message_id_fk FOREIGN KEY (message_id) REFERENCES public.messages(id);
ALTER TABLE ONLY public.runs
    ADD CONSTRAINT runs_backfill_id_fk FOREIGN KEY (backfill_id) REFERENCES public.backfills(id);
ALTER TABLE ONLY public.workers
    ADD CONSTRAINT workers_run_id_fk FOREIGN KEY (run_id) REFERENCES public.runs(id);
