initializeViews("latents", (root) => {
  root.dataset.lmSuppressShortcuts = "true";
  const displayPage = (selectedIndex) =>
    root.querySelectorAll("section").forEach((page, index) => (page.hidden = index !== selectedIndex));
  bindButtons(root, displayPage);
  displayPage(0);
});
