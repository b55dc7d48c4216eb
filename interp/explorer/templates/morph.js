// Updates the children of `parent` in place, which keeps focus, typed text and pending clicks.
const morphChildren = (parent, source) => {
  const [nodes, sourceNodes] = [[...parent.childNodes], [...source.childNodes]];
  sourceNodes.forEach((sourceNode, index) => {
    const node = nodes[index];
    if (!node) parent.append(sourceNode);
    else if (node.nodeName !== sourceNode.nodeName || node.dataset?.key !== sourceNode.dataset?.key) {
      node.replaceWith(sourceNode);
    } else if (node.nodeType !== Node.ELEMENT_NODE) {
      if (node.nodeValue !== sourceNode.nodeValue) node.nodeValue = sourceNode.nodeValue;
    } else if (!("isStatic" in node.dataset)) {
      morphAttributes(node, sourceNode);
      morphChildren(node, sourceNode);
    }
  });
  for (const node of nodes.slice(sourceNodes.length)) node.remove();
};

const morphAttributes = (element, source) => {
  for (const name of element.getAttributeNames()) {
    const isUserState = name === "open" || (name === "tabindex" && source.dataset.pos);
    if (!isUserState && !source.hasAttribute(name)) element.removeAttribute(name);
  }
  for (const { name, value } of source.attributes) {
    if (element.getAttribute(name) === value) continue;
    element.setAttribute(name, value);
    if (name === "value" && element.nodeName === "INPUT") element.value = value;
  }
};

const morphHtml = (element, html) =>
  morphChildren(element, Object.assign(document.createElement("template"), { innerHTML: html }).content);
