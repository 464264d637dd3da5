"""Alembic's entry point. The caller owns the connection and the transaction."""

from alembic import context

from mailbox_backfill.manifest.migrations import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
