"""All that a back end provides: where each weight lies, and where its gradient comes from."""
