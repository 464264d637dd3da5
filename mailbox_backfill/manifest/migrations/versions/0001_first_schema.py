"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "backfills",
        sa.Column("id", Id, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("token", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("base_url", sa.Text()),
        sa.Column("budget", sa.BigInteger()),
        sa.Column("charges", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("wait_until", sa.Double()),
        sa.Column("wait_cause", sa.Text()),
        sa.PrimaryKeyConstraint("id", name="backfills_pk"),
        sa.UniqueConstraint("name", name="backfills_unique"),
    )
    op.create_table(
        "exports",
        sa.Column("id", Id, nullable=False),
        sa.Column("backfill_id", Id, nullable=False),
        sa.Column("url", sa.Text(), nullable=False),
        sa.Column("version", sa.Text(), nullable=False),
        sa.Column("revision", sa.Text()),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("path", sa.Text(), nullable=False),
        sa.Column("mailbox", sa.Text(), nullable=False),
        sa.Column("current", sa.Boolean(), nullable=False),
        sa.Column("standing", sa.Text(), nullable=False),
        sa.Column("narrowed_to", sa.Text()),
        sa.Column("reader_id", Id),
        sa.ForeignKeyConstraint(["backfill_id"], ["backfills.id"], name="exports_backfill_id_fk"),
        sa.PrimaryKeyConstraint("id", name="exports_pk"),
        sa.UniqueConstraint("backfill_id", "url", "version", name="exports_unique"),
    )
    op.create_index("exports_by_standing", "exports", ["backfill_id", "standing"])
    op.create_table(
        "messages",
        sa.Column("id", Id, nullable=False),
        sa.Column("backfill_id", Id, nullable=False),
        sa.Column("sha256", sa.Text(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("header_id", sa.Text(), nullable=False),
        sa.Column("date", sa.Double()),
        sa.Column("generation", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("idempotency_key", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text()),
        sa.Column("analysis_id", sa.Text()),
        sa.Column("settled_at", sa.Double()),
        sa.Column("attempts", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("doubt_since", sa.Double()),
        sa.Column("doubt_credential", sa.Text()),
        sa.Column("not_before", sa.Double()),
        sa.Column("reopenings", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("worker_id", Id),
        sa.Column("left_out_by", Id),
        sa.Column("given_up_by", Id),
        sa.Column("pack_id", Id),
        sa.Column("pack_offset", sa.BigInteger()),
        sa.CheckConstraint(
            "state IN ('pending', 'submitted', 'succeeded', 'rejected', 'review', 'dismissed')",
            name="messages_state_known",
        ),
        sa.ForeignKeyConstraint(["backfill_id"], ["backfills.id"], name="messages_backfill_id_fk"),
        sa.PrimaryKeyConstraint("id", name="messages_pk"),
        sa.UniqueConstraint("backfill_id", "sha256", name="messages_unique"),
    )
    op.create_index(
        "messages_by_pack",
        "messages",
        ["pack_id"],
        sqlite_where=sa.text("pack_id IS NOT NULL"),
        postgresql_where=sa.text("pack_id IS NOT NULL"),
    )
    op.create_index("messages_by_state", "messages", ["backfill_id", "state", "doubt_since", "id"])
    op.create_index(
        "messages_lost",
        "messages",
        ["backfill_id"],
        sqlite_where=sa.text("state = 'pending' AND pack_id IS NULL"),
        postgresql_where=sa.text("state = 'pending' AND pack_id IS NULL"),
    )
    op.create_table(
        "packs",
        sa.Column("id", Id, nullable=False),
        sa.Column("backfill_id", Id, nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("writer_id", Id),
        sa.ForeignKeyConstraint(["backfill_id"], ["backfills.id"], name="packs_backfill_id_fk"),
        sa.PrimaryKeyConstraint("id", name="packs_pk"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "runs",
        sa.Column("id", Id, nullable=False),
        sa.Column("backfill_id", Id, nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("base_url", sa.Text(), nullable=False),
        sa.Column("credential", sa.Text(), nullable=False),
        sa.Column("cache_url", sa.Text(), nullable=False),
        sa.Column("rate", sa.Double()),
        sa.Column("max_concurrency", sa.Integer(), nullable=False),
        sa.Column("max_messages", sa.BigInteger()),
        sa.Column("started_at", sa.Double(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.Column("ended_at", sa.Double()),
        sa.Column("scanning", sa.Boolean(), nullable=False),
        sa.Column("ending", sa.Text()),
        sa.Column("detail", sa.Text()),
        sa.Column("charges", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("charges_before", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("found", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("finished", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("bytes_to_read", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("bytes_read", sa.BigInteger(), server_default="0", nullable=False),
        sa.ForeignKeyConstraint(["backfill_id"], ["backfills.id"], name="runs_backfill_id_fk"),
        sa.PrimaryKeyConstraint("id", name="runs_pk"),
        sqlite_autoincrement=True,
    )
    op.create_index("runs_by_lease", "runs", ["backfill_id", "expires_at"])
    op.create_table(
        "attempts",
        sa.Column("message_id", Id, nullable=False),
        sa.Column("number", sa.BigInteger(), nullable=False),
        sa.Column("generation", sa.BigInteger(), nullable=False),
        sa.Column("request_id", sa.Text(), nullable=False),
        sa.Column("sent_at", sa.Double(), nullable=False),
        sa.Column("seconds", sa.Double()),
        sa.Column("http_status", sa.Integer()),
        sa.Column("code", sa.Text()),
        sa.Column("refused", sa.Boolean()),
        sa.Column("answered_as", sa.Text()),
        sa.Column("response", sa.Text()),
        sa.ForeignKeyConstraint(["message_id"], ["messages.id"], name="attempts_message_id_fk"),
        sa.PrimaryKeyConstraint("message_id", "number", name="attempts_pk"),
    )
    op.create_table(
        "files",
        sa.Column("id", Id, nullable=False),
        sa.Column("backfill_id", Id, nullable=False),
        sa.Column("export_id", Id, nullable=False),
        sa.Column("member", sa.Text(), nullable=False),
        sa.Column("format", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("found", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("messages", sa.BigInteger(), server_default="0", nullable=False),
        sa.ForeignKeyConstraint(["backfill_id"], ["backfills.id"], name="files_backfill_id_fk"),
        sa.ForeignKeyConstraint(["export_id"], ["exports.id"], name="files_export_id_fk"),
        sa.PrimaryKeyConstraint("id", name="files_pk"),
        sa.UniqueConstraint("export_id", "member", name="files_unique"),
    )
    op.create_index("files_by_state", "files", ["backfill_id", "state", "messages", "found"])
    op.create_table(
        "reviews",
        sa.Column("id", Id, nullable=False),
        sa.Column("message_id", Id, nullable=False),
        sa.Column("generation", sa.BigInteger(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("action", sa.Text(), nullable=False),
        sa.Column("note", sa.Text(), nullable=False),
        sa.Column("analysis_id", sa.Text()),
        sa.Column("decided_by", sa.Text(), nullable=False),
        sa.Column("decided_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["message_id"], ["messages.id"], name="reviews_message_id_fk"),
        sa.PrimaryKeyConstraint("id", name="reviews_pk"),
    )
    op.create_table(
        "workers",
        sa.Column("id", Id, nullable=False),
        sa.Column("run_id", Id, nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.Column("busy", sa.Boolean(), nullable=False),
        sa.Column("slots", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("syncs", sa.BigInteger(), server_default="0", nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], name="workers_run_id_fk"),
        sa.PrimaryKeyConstraint("id", name="workers_pk"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "occurrences",
        sa.Column("file_id", Id, nullable=False),
        sa.Column("position", sa.BigInteger(), nullable=False),
        sa.Column("message_id", Id, nullable=False),
        sa.Column("folder", sa.Text(), nullable=False),
        sa.Column("converted", sa.Boolean(), nullable=False),
        sa.Column("incomplete", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["file_id"], ["files.id"], name="occurrences_file_id_fk"),
        sa.ForeignKeyConstraint(["message_id"], ["messages.id"], name="occurrences_message_id_fk"),
        sa.PrimaryKeyConstraint("file_id", "position", "message_id", name="occurrences_pk"),
        sqlite_with_rowid=False,
    )
    op.create_index("occurrences_by_message", "occurrences", ["message_id"])
