"""Teaching a pretrained model facts: finding their subjects, fitting experts, and measuring recall."""
