"""Readers for labeled directories: layouts, class files, masks and annotation formats."""
