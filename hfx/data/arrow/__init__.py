"""Operations on Arrow data of any nesting. Nothing here knows files or features."""
