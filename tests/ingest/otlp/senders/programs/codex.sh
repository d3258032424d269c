echo 42,Lyon > parcels.csv
codex exec --skip-git-repo-check --model gpt-4o-mini \
  -c check_for_update_on_startup=false -c analytics.enabled=false -c feedback.enabled=false -c features.plugins=false \
  -c model_provider=scripted -c web_search=disabled \
  -c "model_providers.scripted={name='scripted', base_url='$OPENAI_BASE_URL', wire_api='responses'}" \
  "Where is parcel 42?"
