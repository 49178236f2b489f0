"""From token ids to text: detokenizing, stop strings and finish reasons."""
