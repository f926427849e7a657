"""Drive logs and detector results. ``drives.read_drives`` runs the stages in order."""
